//! What messages are made of, in every dialect.

use std::borrow::Cow;

use volano_chat::{Message, Role, ToolCall};

use super::media::{IMAGE, Media, medium};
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

/// A message that says `content`, which is a string or a list of parts.
pub fn message(role: Role, content: &Field<'_>, media: &Media<'_>) -> Result<Message, Failure> {
    let mut message = Message::new(role, "");
    extend(&mut message, content, Some(media)).map(|()| message)
}

/// The text of content in which images have no place.
pub fn text(content: &Field<'_>) -> Result<String, Failure> {
    let mut message = Message::default();
    extend(&mut message, content, None).map(|()| message.content)
}

pub fn extend(
    message: &mut Message,
    content: &Field<'_>,
    media: Option<&Media<'_>>,
) -> Result<(), Failure> {
    if content.as_text().is_some() {
        return add(message, content, media);
    }
    let mut parts = content.items().map_err(|_| content.invalid("must be a string or a list"))?;
    parts.try_for_each(|part| add(message, &part, media))
}

/// Parts go on lines of their own.
pub fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push('\n');
    }
    text.push_str(more);
}

pub fn add(
    message: &mut Message,
    part: &Field<'_>,
    media: Option<&Media<'_>>,
) -> Result<(), Failure> {
    let (medium, source) = (medium(part)?, part.get("source"));
    if let (Some(IMAGE), Some(media)) = (medium, media)
        && let Some(image) = media.image(part)?
    {
        message.push_image(image);
        return Ok(());
    }
    let text: Cow<'_, str> = match (part.as_text(), medium) {
        (Some(text), _) => text.into(),
        (_, Some(medium)) => {
            tracing::warn!("replaced {medium} in the history with a note");
            format!("[Here was {medium}, which this model cannot read.]").into()
        }
        _ => match part.get("type").optional()?.unwrap_or("text") {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                part.get("text").required()?
            }
            "refusal" => part.get("refusal").required()?,
            "document" if source.kind()? == Some("text") => source.get("data").required()?,
            "document" => return extend(message, &source.get("content"), media),
            // Such as a search result. The model can read it as it is, and refusing it would
            // refuse every later turn too.
            _ => part.value()?.to_string().into(),
        },
    };
    // An image parts two texts by itself.
    match message.images.last() {
        Some(&(offset, _)) if offset == message.content.len() => message.content.push_str(&text),
        _ => append(&mut message.content, &text),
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
