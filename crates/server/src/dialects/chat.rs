//! OpenAI's Chat Completions.

use serde_json::{Value, json};
use volano_chat::{Conversation, Event, Message, Prompt, Request, Tokenizer, ToolCall};
use volano_program::Token;

use super::choices::{Batch, Style, spelling};
use super::{content, media::Media, options};
use crate::{Server, failure::Failure, field::Field};

const GENERATION_PROMPT: &str = "add_generation_prompt";

#[derive(Clone)]
pub struct ChatStyle {
    logprobs: bool,
}

impl Style for ChatStyle {
    const ID_PREFIX: &str = "chatcmpl-";
    const WHOLE: &str = "chat.completion";
    const CHUNK: &str = "chat.completion.chunk";
    const PROMPT_IDS_IN_CHOICE: bool = false;

    fn read(body: &Field<'_>, server: &Server) -> Result<Batch<Self>, Failure> {
        body.forbid(&["audio", "echo", "web_search_options"], "")?;
        let settings = Request {
            top_logprobs: body.get("top_logprobs").or_default()?,
            ..options::request(body, &body.get("response_format"))?
        };
        let logprobs = body.get("logprobs").or_default::<bool>()? || settings.top_logprobs > 0;
        Ok((settings, vec![(Prompt::Chat(conversation(body, server)?), Self { logprobs })]))
    }

    fn opening(&self) -> Value {
        json!({"delta": {"role": "assistant", "content": ""}})
    }

    fn delta(&self, event: &Event) -> Option<Value> {
        Some(match event {
            Event::Text(text) => json!({"delta": {"content": text}}),
            Event::Reasoning(text) => json!({"delta": {"reasoning_content": text}}),
            Event::CallStart { index, id, name } => {
                let mut call = written(&ToolCall::new(id, name, ""));
                call["index"] = json!(index);
                json!({"delta": {"tool_calls": [call]}})
            }
            Event::CallArguments { index, json } => {
                json!({"delta": {"tool_calls": [{"index": index, "function": {"arguments": json}}]}})
            }
            Event::Finished(_) => json!({"delta": {}}),
            _ => return None,
        })
    }

    fn whole(&self, message: &Message) -> Value {
        let Message { content, reasoning, tool_calls, .. } = message;
        let content = (!content.is_empty() || tool_calls.is_empty()).then_some(content);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() {
            message["reasoning_content"] = json!(reasoning);
        }
        if !tool_calls.is_empty() {
            message["tool_calls"] = tool_calls.iter().map(written).collect();
        }
        json!({"message": message})
    }

    fn logprobs(&mut self, tokens: &[Token], tokenizer: &Tokenizer) -> Value {
        if !self.logprobs || tokens.is_empty() {
            return Value::Null;
        }
        let entry = |&(id, logprob): &(_, f32)| {
            let bytes = tokenizer.bytes(id);
            json!({"token": spelling(&bytes), "logprob": logprob, "bytes": bytes})
        };
        let content = tokens.iter().map(|token| {
            let mut chosen = entry(&(token.id, token.logprob));
            chosen["top_logprobs"] = token.alternatives.iter().map(entry).collect();
            chosen
        });
        json!({"content": content.collect::<Value>(), "refusal": null})
    }
}

fn written(call: &ToolCall) -> Value {
    let function = json!({"name": call.name, "arguments": call.arguments});
    json!({"id": call.id, "type": "function", "function": function})
}

pub fn conversation(body: &Field<'_>, server: &Server) -> Result<Conversation, Failure> {
    body.forbid(&["functions"], "; use `tools`")?;
    let effort = body.get("reasoning_effort").or(body.get("reasoning").get("effort"));
    let messages = body.get("messages");
    let media = Media::new(&messages, server)?;
    let mut conversation = Conversation {
        messages: messages.items()?.map(|m| message(&m, &media)).collect::<Result<_, _>>()?,
        continues: body.get("continue_final_message").or_default()?,
        tools: body.get("tools").items()?.map(|t| tool(&t)).collect::<Result<_, _>>()?,
        ..options::conversation(body, &effort)?
    };
    conversation.thinking =
        body.get("reasoning").get("enabled").optional()?.or(conversation.thinking);
    if let Some(opens_reply) = body.get(GENERATION_PROMPT).optional::<bool>()? {
        conversation.variables.insert(GENERATION_PROMPT.to_owned(), opens_reply.into());
    }
    Ok(conversation)
}

fn tool(tool: &Field<'_>) -> Result<volano_chat::Tool, Failure> {
    match tool.kind()? {
        None | Some("function") => options::tool(&tool.get("function"), "parameters"),
        Some(_) => Err(tool.get("type").invalid("must be function")),
    }
}

fn message(message: &Field<'_>, media: &Media<'_>) -> Result<Message, Failure> {
    message.forbid(&["function_call"], "; use `tool_calls`")?;
    let call = |call: Field<'_>| {
        let function = call.get("function");
        content::call(&call.get("id"), function.get("name").required()?, &function.get("arguments"))
    };
    let (role, content) =
        (content::role(message)?, message.get("content").or(message.get("refusal")));
    Ok(Message {
        reasoning: message.get("reasoning_content").or(message.get("reasoning")).or_default()?,
        tool_calls: message.get("tool_calls").items()?.map(call).collect::<Result<_, _>>()?,
        tool_call_id: message.get("tool_call_id").optional()?,
        name: message.get("name").optional()?,
        ..content::message(role, &content, media)?
    })
}
