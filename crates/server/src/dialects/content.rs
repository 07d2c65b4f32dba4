//! What messages are made of, in every dialect.

use volano_chat::{Role, ToolCall};

use super::media::medium;
use crate::{failure::Failure, field::Field};

pub fn role(message: &Field<'_>) -> Result<Role, Failure> {
    let role = message.get("role");
    Ok(match role.required()? {
        "system" => Role::System,
        "developer" => Role::Developer,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => return Err(role.invalid("must be system, developer, user, assistant or tool")),
    })
}

/// The text of a string, or of a list of parts.
pub fn text(content: &Field<'_>) -> Result<String, Failure> {
    if let Some(text) = content.as_text() {
        return Ok(text.to_owned());
    }
    let mut text = String::new();
    for item in content.items().map_err(|_| content.invalid("must be a string or a list"))? {
        append(&mut text, &part(&item)?);
    }
    Ok(text)
}

/// Parts go on lines of their own.
pub fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push('\n');
    }
    text.push_str(more);
}

pub fn part(part: &Field<'_>) -> Result<String, Failure> {
    if let Some(text) = part.as_text() {
        return Ok(text.to_owned());
    }
    if let Some(medium) = medium(part)? {
        tracing::warn!("replaced {medium} in the history with a note");
        return Ok(format!("[Here was {medium}, which this model cannot read.]"));
    }
    let source = part.get("source");
    match part.get("type").optional()?.unwrap_or("text") {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
            part.get("text").required()
        }
        "refusal" => part.get("refusal").required(),
        "document" if source.kind()? == Some("text") => source.get("data").required(),
        "document" => text(&source.get("content")),
        // Such as a search result. The model can read it as it is, and refusing it would refuse
        // every later turn too.
        _ => Ok(part.value()?.to_string()),
    }
}

/// A call from the history. Its arguments may be JSON, or a string that holds JSON.
pub fn call(id: &Field<'_>, name: String, arguments: &Field<'_>) -> Result<ToolCall, Failure> {
    let arguments = match arguments.as_text() {
        Some(text) => text.to_owned(),
        None if arguments.is_given() => arguments.value()?.to_string(),
        None => String::new(),
    };
    Ok(ToolCall { id: id.or_default()?, name, arguments })
}
