//! A reply's blocks as output items, and the events that build those up.

use serde_json::{Value, json};

use super::tools::{Catalogue, input_in};
use crate::dialects::blocks::{Block, Change, Kind, State};
use crate::dialects::fresh_id;

const CUSTOM: &str = "response.custom_tool_call_input";

pub struct Items {
    catalogue: Catalogue,
    /// What the ids of one response's items have in common.
    stem: String,
}

impl Items {
    pub fn new(catalogue: Catalogue) -> Self {
        Self { catalogue, stem: fresh_id("_") }
    }

    pub fn item(&self, block: &Block) -> Value {
        // A part is announced by an event of its own, after its item.
        let content = Value::from_iter(part(block).filter(|_| !block.text.is_empty()));
        let mut item = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { id, name } => {
                let mut call = match self.catalogue.is_custom(name) {
                    true => json!({"type": "custom_tool_call", "input": input_in(&block.text)}),
                    false => json!({"type": "function_call", "arguments": block.text}),
                };
                // A name that the model made up is passed on, for the client to answer with an error.
                let tool = self.catalogue.find(name);
                call["call_id"] = json!(id);
                call["name"] = json!(tool.map_or(name, |tool| &tool.name));
                if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_ref()) {
                    call["namespace"] = json!(namespace);
                }
                call
            }
        };
        item["id"] = self.id(block).into();
        item["status"] = json!(match block.state {
            State::Open => "in_progress",
            State::Complete => "completed",
            State::CutShort => "incomplete",
        });
        item
    }

    /// Sends the events for what has happened to `block`.
    pub fn report(&self, block: &Block, change: Change<'_>, mut send: impl FnMut(&str, Value)) {
        let (stream, whole_key) = self.stream(block);
        let is_call = matches!(block.kind, Kind::Call { .. });
        let of_item = || json!({"output_index": block.index, "item": self.item(block)});
        let within = |key: &str, value: Value| {
            let mut fields = json!({"output_index": block.index, "item_id": self.id(block)});
            fields[key] = value;
            if !is_call {
                fields["content_index"] = 0.into();
            }
            if block.kind == Kind::Text && key != "part" {
                fields["logprobs"] = json!([]);
            }
            fields
        };
        match change {
            Change::Opened => {
                send("response.output_item.added", of_item());
                if let Some(part) = part(block) {
                    send("response.content_part.added", within("part", part));
                }
            }
            // A custom tool's input is known only once its arguments parse.
            Change::Grew(_) if stream == CUSTOM => {}
            Change::Grew(text) => send(&format!("{stream}.delta"), within("delta", text.into())),
            // Codex runs every call that is reported as done.
            Change::Closed if is_call && block.state == State::CutShort => {}
            Change::Closed => {
                let mut whole = block.text.clone();
                if stream == CUSTOM {
                    whole = input_in(&whole);
                    send(&format!("{stream}.delta"), within("delta", json!(whole)));
                }
                send(&format!("{stream}.done"), within(whole_key, whole.into()));
                if let Some(part) = part(block) {
                    send("response.content_part.done", within("part", part));
                }
                send("response.output_item.done", of_item());
            }
        }
    }

    /// How the names of a block's events start, and the key of its whole text in the last one.
    fn stream(&self, block: &Block) -> (&'static str, &'static str) {
        match &block.kind {
            Kind::Reasoning => ("response.reasoning_text", "text"),
            Kind::Text => ("response.output_text", "text"),
            Kind::Call { name, .. } if self.catalogue.is_custom(name) => (CUSTOM, "input"),
            Kind::Call { .. } => ("response.function_call_arguments", "arguments"),
        }
    }

    fn id(&self, block: &Block) -> String {
        let prefix = match block.kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}{}{}", self.stem, block.index)
    }
}

fn part(block: &Block) -> Option<Value> {
    let text = &block.text;
    match block.kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => {
            Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}))
        }
        Kind::Call { .. } => None,
    }
}
