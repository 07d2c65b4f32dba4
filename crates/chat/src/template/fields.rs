//! Messages, calls and tools, with the fields that templates look for.

use serde_json::{Value, json};

use super::abilities::Abilities;
use crate::{Message, Tool, ToolCall};

/// A message as templates read it.
pub(super) fn message_json(message: &Message, able: &Abilities) -> Value {
    let Message { role, content, reasoning, tool_calls, tool_call_id, name, .. } = message;
    let mut json = json!({ "role": role, "content": content });
    if able.reasoning_blocks && !reasoning.is_empty() {
        json["content"] = json!([
            { "type": "thinking", "thinking": reasoning },
            { "type": "text", "text": content },
        ]);
    } else if !reasoning.is_empty() {
        for field in ["reasoning_content", "reasoning", "thinking"] {
            json[field] = reasoning.as_str().into();
        }
    }
    if !tool_calls.is_empty() {
        json["tool_calls"] = tool_calls.iter().map(call_json).collect();
    }
    for (field, value) in [("tool_call_id", tool_call_id), ("name", name)] {
        if let Some(value) = value {
            json[field] = value.as_str().into();
        }
    }
    json
}

pub(super) fn call_json(call: &ToolCall) -> Value {
    let function = json!({ "name": call.name, "arguments": call.object() });
    json!({ "id": call.id, "type": "function", "function": function })
}

pub(super) fn tool_json(tool: &Tool) -> Value {
    let Tool { name, description, .. } = tool;
    let function = json!({ "name": name, "description": description, "parameters": tool.schema() });
    json!({ "type": "function", "function": function })
}

/// For a template that trips over a schema: the same parameters, with all that is said of each
/// moved into its description.
pub(super) fn simplify(tool: &mut Value) {
    let schema = &mut tool["function"]["parameters"];
    let listed = schema["properties"].as_object().into_iter().flatten();
    let properties = listed.map(|(key, property)| {
        let kind = property["type"].as_str().or(property["type"][0].as_str());
        (
            key.clone(),
            json!({ "type": kind.unwrap_or("string"), "description": property.to_string() }),
        )
    });
    let required =
        schema["required"].as_array().into_iter().flatten().filter(|key| key.is_string());
    let (properties, required): (Value, Vec<_>) = (properties.collect(), required.collect());
    *schema = json!({ "type": "object", "properties": properties, "required": required });
}
