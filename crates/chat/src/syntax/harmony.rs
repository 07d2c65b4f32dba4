//! `<|channel|>commentary to=functions.f<|message|>{"x": 1}`: the harmony format of gpt-oss.

use super::{Layout, Syntax, Thinking};
use crate::Event;
use crate::grammar::Lark;
use crate::parser::{Reader, json};

pub(super) const THINKING: Thinking =
    Thinking { open: "<|channel|>analysis<|message|>", close: "<|end|><|start|>assistant" };

pub(super) const SYNTAX: Syntax = Syntax {
    signs: &["to=functions.probe", "<|channel|>commentary"],
    layout: Layout::Channels {
        read: |reader| Box::pin(reply(reader)),
        answer: "<|channel|>final<|message|>",
    },
    openers: &[""],
    read: |reader| Box::pin(json::arguments(reader)),
    before: "",
    between: None,
    after: "",
    grammar: |lark, name, schema| {
        let to = [Lark::text(" to=functions."), Lark::text(name)].join(" ");
        let [channel, hint, body] =
            ["<|channel|>commentary", "<|constrain|>", "json<|message|>"].map(|m| lark.marker(m));
        let json = lark.json(schema);
        Ok(format!("({to} {channel} | {channel} {to}) \" \" ({hint})? {body} {json}"))
    },
    message_ends: &["<|end|>"],
};

async fn reply(reader: &mut Reader) {
    let (mut reasoned, mut spoke) = (false, false);
    while reader.peek().await.is_some() {
        let start = reader.at;
        let Some(header) = header(reader).await else { return };
        let recipient = header.split_once("to=").map(|(_, rest)| {
            let name = rest.split([' ', '<']).next().unwrap_or(rest);
            name.strip_prefix("functions.").unwrap_or(name)
        });
        match recipient {
            Some(name) if !name.is_empty() && !reader.tools.is_empty() => {
                reader.start_call(name.to_owned());
                (SYNTAX.read)(reader).await;
                reader.space().await;
                body(reader, Event::Text, false).await;
            }
            // With no tools to call, a message to one is no more than a thought.
            _ if recipient.is_some() || header.contains("<|channel|>analysis") => {
                body(reader, Event::Reasoning, std::mem::replace(&mut reasoned, true)).await;
                reader.count_reasoning(start..reader.at);
            }
            _ => body(reader, Event::Text, std::mem::replace(&mut spoke, true)).await,
        }
    }
}

/// Reads a message's header. Text with none has an empty one.
async fn header(reader: &mut Reader) -> Option<String> {
    let start = reader.at;
    if reader.sees(&["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", " to="]).await {
        while !reader.eat("<|message|>").await {
            reader.next().await?;
        }
    }
    Some(reader.since(start))
}

/// Reads a message to its end. If it `follows` one of its kind, a blank line parts them.
async fn body(reader: &mut Reader, event: fn(String) -> Event, follows: bool) {
    if follows {
        reader.emit(event("\n\n".to_owned()));
    }
    while !reader.eat("<|end|>").await && !reader.sees(&["<|start|>", "<|channel|>"]).await {
        let Some(text) = reader.next_shown().await else { return };
        reader.emit(event(text));
    }
}
