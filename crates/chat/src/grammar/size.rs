//! Measures a grammar before it is compiled, since llguidance cannot be stopped once it has begun.
//!
//! The unit is the part: a rule, group, literal or subschema. What costs more counts as several,
//! by weights that put the largest grammars at about a second.

use std::collections::HashSet;

use llguidance::api::GrammarWithLexer;
use serde_json::{Map, Value};

pub(super) const MAX_PARTS: usize = 1 << 16;
pub(super) const MAX_BYTES: usize = 8 << 20;
pub(super) const TOO_LARGE: &str =
    "it is past the limit of 65,536 parts or 8 MiB; use fewer or smaller schemas and rules";

pub(super) fn parts(grammar: &GrammarWithLexer) -> usize {
    let lark = grammar.lark_grammar.as_deref().unwrap_or_default();
    let literals: HashSet<_> = lark.split(['"', '/']).take(16 * MAX_PARTS).collect();
    let schema = grammar.json_schema.as_ref().map_or(0, schema_parts);
    lark.matches([':', '(', '[']).count() + literals.len() + schema
}

pub(super) fn schema_parts(json: &Value) -> usize {
    match json {
        Value::Object(fields) => {
            let is_flat = |key: &str, value: &Value| key == "enum" && value.is_array();
            let inner = fields.iter().filter(|(key, value)| !is_flat(key, value));
            1 + width(fields) + inner.map(|(_, value)| schema_parts(value)).sum::<usize>()
        }
        Value::Array(items) => items.iter().map(|item| schema_parts(item).max(1)).sum(),
        scalar => scalar.is_boolean().into(),
    }
}

/// What an object's names cost. llguidance compares each name with all others in the grammar,
/// hashes the rest of the list at each one, and intersects each pair of patterns. To count optional
/// properties, it writes the whole list once for each.
fn width(schema: &Map<String, Value>) -> usize {
    let count = |keyword| match schema.get(keyword) {
        Some(Value::Object(members)) => members.len().min(MAX_PARTS),
        Some(Value::Array(members)) => members.len().min(MAX_PARTS),
        _ => 0,
    };
    let (listed, required) = (count("properties"), count("required"));
    let (names, patterns) = (listed.max(required), count("patternProperties"));
    let is_counted = schema.contains_key("minProperties") || schema.contains_key("maxProperties");
    let copies = if is_counted { names - required } else { 0 };
    let lists = names * names / 1024 + 2 * copies * names;
    (4 * names + lists + patterns * (2 * patterns + names)).min(MAX_PARTS)
}
