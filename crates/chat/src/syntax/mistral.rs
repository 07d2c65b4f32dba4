//! `[TOOL_CALLS]f[ARGS]{"x": 1}`: Mistral, and the two ways in which its older models wrote calls.

use super::{Layout, Syntax, Thinking, hermes};
use crate::grammar::Lark;
use crate::parser::{Reader, json};

pub(super) const THINKING: Thinking = Thinking { open: "[THINK]", close: "[/THINK]" };

pub(super) const SYNTAX: Syntax = Syntax {
    signs: &["[TOOL_CALLS]probe[ARGS]"],
    layout: Layout::Anywhere,
    openers: &["[TOOL_CALLS]"],
    read: |reader| Box::pin(read(reader)),
    before: "",
    between: Some("[TOOL_CALLS]"),
    after: "",
    grammar: |lark, name, schema| {
        Ok([Lark::text(name), lark.marker("[ARGS]"), lark.json(schema)].join(" "))
    },
    message_ends: &["[/SYSTEM_PROMPT]", "[/AVAILABLE_TOOLS]", "[/INST]", "[/TOOL_RESULTS]"],
};

/// `[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}`
pub(super) const WITH_IDS: Syntax = Syntax {
    signs: &["[TOOL_CALLS]probe[CALL_ID]"],
    grammar: |lark, name, schema| {
        let id = format!("({} /[a-zA-Z0-9]{{9}}/)?", lark.marker("[CALL_ID]"));
        Ok([Lark::text(name), id, lark.marker("[ARGS]"), lark.json(schema)].join(" "))
    },
    ..SYNTAX
};

/// `[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]`
pub(super) const LIST: Syntax = Syntax {
    signs: &["[TOOL_CALLS]", "[{\"name\": \"probe\""],
    before: "[",
    between: Some(", "),
    after: "]",
    grammar: |lark, name, schema| {
        let end = r#"/(, "id": "[a-zA-Z0-9]{9}")?\}/"#;
        Ok(format!("{} {end}", hermes::members(lark, name, schema)))
    },
    ..SYNTAX
};

async fn read(reader: &mut Reader) -> Option<()> {
    reader.expect("[TOOL_CALLS]").await?;
    if reader.eat_spaced("[").await {
        json::call(reader, false).await?;
        while reader.eat_spaced(",").await {
            json::call(reader, false).await?;
        }
        return reader.expect("]").await;
    }
    reader.space().await;
    let name = reader.name().await?;
    if reader.eat("[CALL_ID]").await {
        reader.name().await;
    }
    reader.expect("[ARGS]").await?;
    reader.start_call(name);
    json::arguments(reader).await
}
