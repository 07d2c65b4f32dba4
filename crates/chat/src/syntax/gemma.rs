//! `<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>`: Gemma 4. Values nest as in JSON, but
//! keys are bare, and strings stand unescaped between two quote tokens.

use std::collections::HashMap;

use super::{Layout, Syntax, Thinking};
use crate::grammar::{Lark, Unenforceable};
use crate::parser::{Reader, json};
use crate::schema::{Kind, Schema};

const QUOTE: &str = "<|\"|>";

pub(super) const THINKING: Thinking = Thinking { open: "<|channel>thought", close: "<channel|>" };

pub(super) const SYNTAX: Syntax = Syntax {
    signs: &["<|tool_call>call:probe{"],
    layout: Layout::Anywhere,
    openers: &["<|tool_call>"],
    read: |reader| Box::pin(read(reader)),
    before: "",
    between: Some("<tool_call|><|tool_call>"),
    after: "<tool_call|>",
    grammar: |lark, name, schema| {
        let arguments = Values { lark, rules: HashMap::new() }.value(schema)?;
        Ok(format!("{} {arguments}", Lark::text(&format!("call:{name}"))))
    },
    message_ends: &["<tool_response|>"],
};

async fn read(reader: &mut Reader) -> Option<()> {
    reader.expect("<|tool_call>").await?;
    reader.expect("call:").await?;
    let name = reader.name().await?;
    reader.expect("{").await?;
    reader.start_call(name);
    reader.arguments("{");
    let (mut closers, mut at_key) = (vec!["}"], true);
    while let Some(&closer) = closers.last() {
        reader.space().await;
        let was_at_key = std::mem::take(&mut at_key);
        if reader.eat(closer).await {
            reader.arguments(closer);
            closers.pop();
        } else if reader.eat(",").await {
            reader.arguments(", ");
            at_key = closer == "}";
        } else if was_at_key {
            key(reader).await?;
        } else if reader.eat("{").await {
            reader.arguments("{");
            closers.push("}");
            at_key = true;
        } else if reader.eat("[").await {
            reader.arguments("[");
            closers.push("]");
        } else if reader.eat(QUOTE).await {
            string(reader).await?;
        } else {
            let word = reader.take_while(|c| !",]}".contains(c)).await;
            reader.sees(&[",", closer]).await.then_some(())?;
            reader.arguments(json::parse(&word).unwrap_or(word.trim().into()).to_string());
        }
    }
    reader.end_call();
    reader.expect("<tool_call|>").await
}

async fn key(reader: &mut Reader) -> Option<()> {
    if reader.eat(QUOTE).await {
        string(reader).await?;
    } else {
        let key = reader.take_while(|c| c != ':').await;
        reader.arguments(json::quote(key.trim().trim_matches('"')));
    }
    reader.expect(":").await?;
    reader.arguments(": ");
    Some(())
}

/// Streams a string from after its opening quote.
async fn string(reader: &mut Reader) -> Option<()> {
    reader.arguments("\"");
    while !reader.eat(QUOTE).await {
        let piece = reader.next().await?;
        reader.arguments(json::escape(&piece));
    }
    reader.arguments("\"");
    Some(())
}

/// Writes the grammar of the values in one tool's schema.
struct Values<'l, 't> {
    lark: &'l mut Lark<'t>,
    /// The rule for each schema seen, which is what ends a recursive one.
    rules: HashMap<String, String>,
}

impl Values<'_, '_> {
    fn value(&mut self, schema: &Schema<'_>) -> Result<String, Unenforceable> {
        let identity = schema.to_json().to_string();
        self.lark.count(identity.len())?;
        if let Some(rule) = self.rules.get(&identity) {
            return Ok(rule.clone());
        }
        let rule = self.lark.name();
        self.rules.insert(identity, rule.clone());
        let branches = schema.branches()?;
        let choices = branches.iter().map(|branch| self.branch(branch));
        let choices = choices.collect::<Result<Vec<_>, _>>()?;
        self.lark.define(&rule, &choices.join(" | "));
        Ok(rule)
    }

    fn branch(&mut self, schema: &Schema<'_>) -> Result<String, Unenforceable> {
        match schema.kind() {
            Kind::String => {
                Ok([self.lark.marker(QUOTE), self.lark.bare_string(schema, QUOTE)?].join(" "))
            }
            Kind::Object => self.object(schema),
            Kind::Array => {
                let (items, least, most) = schema.items()?;
                let item = self.value(&items)?;
                Ok(format!("\"[\" {} \"]\"", Lark::list(&item, least, most)))
            }
            Kind::Any => {
                schema.refuse_all_but(&[])?;
                self.value(&schema.of_every_type())
            }
            Kind::Null | Kind::Boolean | Kind::Number => Ok(self.lark.json(schema)),
        }
    }

    fn object(&mut self, schema: &Schema<'_>) -> Result<String, Unenforceable> {
        let mut properties = schema.properties()?;
        // The template sorts keys, in definitions and calls alike, so that is what the model does.
        properties.sort_by_key(|(key, ..)| key.to_lowercase());
        // From the last member back: all that may follow `{`, and all that may follow a member.
        let (mut first, mut rest) = (Lark::text(""), Lark::text(""));
        for (key, schema, required) in properties.into_iter().rev() {
            let member = format!("{} {}", Lark::text(&format!("{key}:")), self.value(&schema)?);
            let skipped = if required { String::new() } else { format!("| {first}") };
            first = self.lark.rule(&format!("{member} {rest} {skipped}"));
            rest = self
                .lark
                .rule(&format!("(\",\" {member}){} {rest}", if required { "" } else { "?" }));
        }
        if let Some(schema) = schema.other_properties() {
            first = Lark::list(&format!("/[\\w.-]+:/ {}", self.value(&schema)?), 0, None);
        }
        Ok(format!("\"{{\" {first} \"}}\""))
    }
}
