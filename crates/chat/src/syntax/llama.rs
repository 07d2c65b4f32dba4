//! `{"name": "f", "parameters": {"x": 1}}` as the whole reply: Llama 3.

use super::{Layout, Syntax};
use crate::grammar::Lark;
use crate::parser::{Reader, json};

pub(super) const SYNTAX: Syntax = Syntax {
    signs: &["<|end_header_id|>\n\n{\"name\": \"probe\", \"parameters\""],
    layout: Layout::Alone,
    openers: &["{", "<|python_tag|>"],
    read: |reader| Box::pin(read(reader)),
    before: "",
    between: None,
    after: "}",
    grammar: |lark, name, schema| {
        // In the pieces that JSON has, because until the name this may as well be a JSON response.
        let head = ["\"name\"", ":", " ", &json::quote(name), ", \"parameters\": "].map(Lark::text);
        Ok(format!("{} {}", head.join(" "), lark.json(schema)))
    },
    message_ends: &[],
};

async fn read(reader: &mut Reader) -> Option<()> {
    let tagged = reader.eat("<|python_tag|>").await;
    json::call(reader, !tagged).await?;
    reader.expect(";").await
}
