//! `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`: Hermes, Qwen 2.5 and Qwen 3.
//!
//! A model whose template has no syntax that we know is taught this one, in its messages.

use serde_json::Value;

use super::{Layout, Syntax};
use crate::grammar::Lark;
use crate::parser::{Reader, json};
use crate::schema::Schema;

pub(crate) const SYNTAX: Syntax = Syntax {
    signs: &["<tool_call>\n{\"name\": \"probe\""],
    layout: Layout::Anywhere,
    openers: &["<tool_call>"],
    read: |reader| Box::pin(read(reader)),
    before: "\n",
    between: Some("\n</tool_call>\n<tool_call>\n"),
    after: "\n</tool_call>",
    grammar: |lark, name, schema| Ok([members(lark, name, schema), Lark::text("}")].join(" ")),
    message_ends: &[],
};

async fn read(reader: &mut Reader) -> Option<()> {
    reader.expect("<tool_call>").await?;
    let call = json::call(reader, false).await;
    reader.expect("</tool_call>").await.and(call)
}

/// The grammar of a call up to the end of its arguments.
pub(super) fn members(lark: &mut Lark<'_>, name: &str, schema: &Schema<'_>) -> String {
    let head = Lark::text(&format!("{{\"name\": {}, \"arguments\": ", json::quote(name)));
    [head, lark.json(schema)].join(" ")
}

/// Tells a model what it can call, and how.
pub(crate) fn instructions(tools: &[Value]) -> String {
    let tools: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let example = call("tool name", "{\"parameter name\": \"value\"}");
    format!(
        "You can call these tools, whose parameters are given as JSON Schema:\n{tools}\n\
         To call one, write this and end your turn:\n{example}\n\
         The result will come between <tool_response> tags."
    )
}

pub(crate) fn call(name: &str, arguments: &str) -> String {
    let name = json::quote(name);
    format!("<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>")
}

pub(crate) fn result(content: &str) -> String {
    format!("<tool_response>\n{content}\n</tool_response>")
}
