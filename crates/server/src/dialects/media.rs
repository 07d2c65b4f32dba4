//! The parts of a message that a text model cannot read.

use volano_chat::Role;

use super::content::role;
use crate::{failure::Failure, field::Field};

/// What a part is, if it is not text.
pub fn medium(part: &Field<'_>) -> Result<Option<&'static str>, Failure> {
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
pub fn refuse_new(messages: &Field<'_>) -> Result<(), Failure> {
    let instructs = |m: &Field<'_>| matches!(role(m), Ok(Role::System | Role::Developer));
    messages.items()?.filter(|m| !instructs(m)).last().map_or(Ok(()), |last| refuse(&last))
}

fn refuse(holder: &Field<'_>) -> Result<(), Failure> {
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
            refuse(part)?;
        }
    }
    Ok(())
}
