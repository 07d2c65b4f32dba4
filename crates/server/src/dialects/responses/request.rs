//! A Responses request as a conversation.

use volano_chat::{Conversation, Message, Role, ToolCall, ToolChoice};

use super::tools::{Catalogue, arguments_for, flat_name};
use crate::dialects::{content, options};
use crate::{failure::Failure, field::Field};

const STATELESS: &str = ", since nothing is stored; send the whole history, with `store` false";

pub fn conversation(body: &Field<'_>) -> Result<(Conversation, Catalogue), Failure> {
    body.forbid(&["previous_response_id", "conversation", "prompt", "background"], STATELESS)?;
    let mut conversation = options::conversation(body, &body.get("reasoning").get("effort"))?;
    if let ToolChoice::Named(name) = &mut conversation.tool_choice {
        *name = called(&body.get("tool_choice"))?;
    }
    let Conversation { messages, tools, .. } = &mut conversation;
    let mut catalogue = Catalogue::default();
    catalogue.add(&body.get("tools"), None, tools)?;

    let instructions = content::text(&body.get("instructions"))?;
    messages.extend((!instructions.is_empty()).then(|| Message::system(instructions)));
    let input = body.get("input");
    match input.as_text() {
        Some(text) => messages.push(Message::user(text)),
        None => input.items()?.try_for_each(|item| add(&item, messages))?,
    }
    Ok((conversation, catalogue))
}

fn add(item: &Field<'_>, messages: &mut Vec<Message>) -> Result<(), Failure> {
    let call_id = item.get("call_id");
    match item.get("type").optional()?.unwrap_or("message") {
        "message" => match (content::role(item)?, content::text(&item.get("content"))?) {
            (Role::Assistant, text) => content::append(&mut assistant(messages).content, &text),
            (role, text) => messages.push(Message::new(role, text)),
        },
        "reasoning" => {
            let mut text = content::text(&item.get("content"))?;
            if text.is_empty() {
                text = content::text(&item.get("summary"))?;
            }
            if !text.is_empty() {
                content::append(&mut assistant(messages).reasoning, &text);
            }
        }
        "function_call" => {
            let call = content::call(&call_id, called(item)?, &item.get("arguments"))?;
            assistant(messages).tool_calls.push(call);
        }
        "custom_tool_call" => {
            let arguments = arguments_for(item.get("input").or_default()?);
            let call = ToolCall::new(call_id.required::<&str>()?, called(item)?, arguments);
            assistant(messages).tool_calls.push(call);
        }
        "function_call_output" | "custom_tool_call_output" => {
            let output = content::text(&item.get("output"))?;
            messages.push(Message::tool(call_id.or_default::<&str>()?, output));
        }
        "item_reference" => return Err(item.invalid(format_args!("cannot be found{STATELESS}"))),
        // What is left records the work of hosted tools, in a conversation that began elsewhere.
        _ => tracing::warn!("left an input item of an unknown type out of the prompt"),
    }
    Ok(())
}

/// The assistant's items in a row are one turn, so that results follow their calls.
fn assistant(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::assistant(""));
    }
    messages.last_mut().expect("there is a message by now")
}

fn called(call: &Field<'_>) -> Result<String, Failure> {
    Ok(flat_name(call.get("namespace").optional()?, call.get("name").required()?))
}
