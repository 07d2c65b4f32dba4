//! What messages are made of, in every dialect.

use volano_chat::{Role, ToolCall};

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

/// What a part is, if it is not text.
fn medium(part: &Field<'_>) -> Result<Option<&'static str>, Failure> {
    if part.as_text().is_some() {
        return Ok(None);
    }
    Ok(match part.kind()?.unwrap_or("text") {
        "image" | "image_url" | "input_image" => Some("an image"),
        "document" if matches!(part.get("source").kind()?, Some("text" | "content")) => None,
        "audio" | "audio_url" | "input_audio" | "video_url" | "document" | "file"
        | "input_file" => Some("a file or a recording"),
        _ => None,
    })
}

/// Refuses what is not text in the message that is to be answered. Further back it becomes a note,
/// since a client keeps a refused message in its history, and sends it with every later turn.
pub fn refuse_new_media(messages: &Field<'_>) -> Result<(), Failure> {
    let instructs = |m: &Field<'_>| matches!(role(m), Ok(Role::System | Role::Developer));
    messages.items()?.filter(|m| !instructs(m)).last().map_or(Ok(()), |last| refuse_media(&last))
}

fn refuse_media(holder: &Field<'_>) -> Result<(), Failure> {
    let content = holder.get("content").or(holder.get("output"));
    let parts = Vec::from_iter(content.items().into_iter().flatten());
    // Results that the user's words follow belong to an earlier turn.
    let is_result = |part: &Field<'_>| part.get("type").as_text() == Some("tool_result");
    let answered = parts.iter().rposition(|part| !is_result(part)).unwrap_or(0);
    for (index, part) in parts.iter().enumerate() {
        if let Some(medium) = medium(part)? {
            return Err(part.invalid(format_args!("is {medium}, but this server reads only text")));
        }
        if index >= answered {
            refuse_media(part)?;
        }
    }
    Ok(())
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
