//! A Messages request as a conversation.

use volano_chat::{Conversation, Message, Role};

use crate::dialects::{content, media::Media, options};
use crate::{Server, failure::Failure, field::Field};

/// Starts a line that Claude Code writes for Anthropic's accounts. It differs between
/// conversations, so it would keep them from sharing a cached prefix.
const ATTRIBUTION: &str = "x-anthropic-billing-header:";

pub fn conversation(body: &Field<'_>, server: &Server) -> Result<Conversation, Failure> {
    let mut conversation = options::conversation(body, &body.get("output_config").get("effort"))?;
    // In this API there is no reasoning unless it is asked for.
    conversation.thinking = Some(!matches!(body.get("thinking").kind()?, None | Some("disabled")));
    let choice = body.get("tool_choice");
    conversation.single_call |=
        choice.as_text().is_none() && choice.get("disable_parallel_tool_use").or_default()?;

    for tool in body.get("tools").items()? {
        // Other types are tools that only Anthropic defines or runs.
        if matches!(tool.kind()?, None | Some("custom")) {
            conversation.tools.push(options::tool(&tool, "input_schema")?);
        }
    }
    let system = content::text(&body.get("system"))?;
    let system = match system.strip_prefix(ATTRIBUTION) {
        Some(rest) => rest.split_once('\n').unwrap_or_default().1,
        None => &system,
    };
    conversation.messages.extend((!system.is_empty()).then(|| Message::system(system)));
    let media = Media::new(&body.get("messages"), server)?;
    for message in body.get("messages").items()? {
        add(&message, &media, &mut conversation.messages)?;
    }
    conversation.messages.pop_if(|last| *last == Message::assistant(""));
    let is_unfinished = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    conversation.continues = conversation.messages.last().is_some_and(is_unfinished);
    Ok(conversation)
}

/// Each tool result becomes a message of its own, ahead of the rest of the turn.
fn add(turn: &Field<'_>, media: &Media<'_>, messages: &mut Vec<Message>) -> Result<(), Failure> {
    let (role, blocks) = (content::role(turn)?, turn.get("content"));
    if let Some(text) = blocks.as_text() {
        messages.push(Message::new(role, text));
        return Ok(());
    }
    let (mut message, before) = (Message::new(role, ""), messages.len());
    for block in blocks.items()? {
        match block.get("type").required()? {
            "thinking" => {
                content::append(&mut message.reasoning, block.get("thinking").or_default()?)
            }
            // Only the model that wrote it can read it.
            "redacted_thinking" => {}
            "tool_use" if role == Role::Assistant => {
                let name = block.get("name").required()?;
                message.tool_calls.push(content::call(
                    &block.get("id"),
                    name,
                    &block.get("input"),
                )?);
            }
            "tool_result" => messages.push(result(&block, media)?),
            _ => content::add(&mut message, &block, Some(media))?,
        }
    }
    if messages.len() == before || message != Message::new(role, "") {
        messages.push(message);
    }
    Ok(())
}

fn result(block: &Field<'_>, media: &Media<'_>) -> Result<Message, Failure> {
    let mut result = content::message(Role::Tool, &block.get("content"), media)?;
    // Templates have no place for the flag.
    let flag = if block.get("is_error").or_default()? { "Error: " } else { "" };
    result.content.insert_str(0, flag);
    result.images.iter_mut().for_each(|(offset, _)| *offset += flag.len());
    Ok(Message { tool_call_id: Some(block.get("tool_use_id").required()?), ..result })
}
