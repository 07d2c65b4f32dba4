//! Anthropic's Messages.

mod request;

use serde_json::{Value, json};
use volano_chat::{Event, FinishReason, Prompt, ToolCall};

use super::blocks::{Block, Blocks, Change, Kind, State};
use super::{fresh_id, options};
use crate::exchange::{Dialect, Order, Tokens};
use crate::{Server, failure::Failure, field::Field, sse::Sse, tokens};

/// Clients keep only reasoning that is signed. Nothing checks this when it comes back.
const SIGNATURE: &str = "dm9sYW5v";

pub fn count_tokens(body: &Field<'_>, server: &Server) -> Result<Value, Failure> {
    let prompt = Prompt::Chat(request::conversation(body, server)?);
    Ok(json!({"input_tokens": tokens::encode(&prompt, server.chat()?)?.len()}))
}

pub struct Messages {
    id: String,
    model: String,
    prompt_tokens: usize,
    blocks: Blocks,
}

impl Dialect for Messages {
    fn read(body: &Field<'_>, model: &str, server: &Server) -> Result<(Order, Self), Failure> {
        let format = body.get("output_config").get("format").or(body.get("output_format"));
        let order =
            Order::single(request::conversation(body, server)?, options::request(body, &format)?);
        let (id, model) = (fresh_id("msg_"), model.to_owned());
        Ok((order, Self { id, model, prompt_tokens: 0, blocks: Blocks::default() }))
    }

    fn open(&mut self, prompts: &[Tokens], out: &mut Sse) {
        self.prompt_tokens = prompts[0].len();
        out.event("message_start", || json!({"message": self.message()}));
    }

    fn event(&mut self, _: usize, event: Event, out: &mut Sse) {
        self.blocks.absorb(&event, |block, change| {
            let index = block.index;
            let mut delta = |kind: &str, key: &str, text: &str| {
                let fields = || json!({"index": index, "delta": {"type": kind, key: text}});
                out.event("content_block_delta", fields);
            };
            match (change, &block.kind) {
                (Change::Opened, _) => out.event(
                    "content_block_start",
                    || json!({"index": index, "content_block": written(block, "")}),
                ),
                (Change::Grew(text), Kind::Reasoning) => delta("thinking_delta", "thinking", text),
                (Change::Grew(text), Kind::Text) => delta("text_delta", "text", text),
                (Change::Grew(json), Kind::Call { .. }) => {
                    delta("input_json_delta", "partial_json", json);
                }
                (Change::Closed, kind) => {
                    if *kind == Kind::Reasoning {
                        delta("signature_delta", "signature", SIGNATURE);
                    }
                    out.event("content_block_stop", || json!({"index": index}));
                }
            }
        });
    }

    fn heartbeat(&mut self, out: &mut Sse) {
        out.event("ping", || json!({}));
    }

    fn close(&mut self, out: &mut Sse) {
        out.event("message_delta", || json!({"delta": self.stop(), "usage": self.usage()}));
        out.event("message_stop", || json!({}));
    }

    fn fail(&mut self, failure: &Failure, out: &mut Sse) {
        out.event("error", || failure.anthropic());
    }

    fn whole(self) -> Value {
        self.message()
    }
}

impl Messages {
    fn message(&self) -> Value {
        let content: Value = self.blocks.all.iter().map(|b| written(b, SIGNATURE)).collect();
        let stop = self.stop();
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model,
            "content": content,
            "stop_reason": stop["stop_reason"], "stop_sequence": stop["stop_sequence"],
            "usage": self.usage(),
        })
    }

    fn stop(&self) -> Value {
        let ending = &self.blocks.ending;
        let (reason, sequence) = match ending.reason() {
            None => (None, None),
            Some(FinishReason::ContextFull) => (Some("model_context_window_exceeded"), None),
            Some(_) if ending.is_cut_short() => (Some("max_tokens"), None),
            Some(FinishReason::ToolCalls) => (Some("tool_use"), None),
            Some(FinishReason::Stop(sequence)) => (Some("stop_sequence"), Some(sequence)),
            Some(_) => (Some("end_turn"), None),
        };
        json!({"stop_reason": reason, "stop_sequence": sequence})
    }

    /// The three input counts add up to the prompt.
    fn usage(&self) -> Value {
        let cached = self.blocks.ending.count(|finish| finish.cached_tokens);
        json!({
            "input_tokens": self.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.blocks.ending.count(|finish| finish.generated_tokens),
        })
    }
}

fn written(block: &Block, signature: &str) -> Value {
    match &block.kind {
        Kind::Reasoning => {
            json!({"type": "thinking", "thinking": block.text, "signature": signature})
        }
        Kind::Text => json!({"type": "text", "text": block.text}),
        Kind::Call { id, name } => {
            let input = match block.state {
                State::Complete => ToolCall::new(id, name, &block.text).object(),
                State::Open | State::CutShort => json!({}),
            };
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}
