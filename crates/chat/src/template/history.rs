//! Fits any history to what a template can render.
//!
//! Agents send their whole history with each turn, so a message that a template refused would
//! fail every turn from then on. Each message stays in its place, and what becomes of it does not
//! depend on later ones, so that prompts keep their common prefix.

use std::collections::VecDeque;

use serde_json::Value;

use super::abilities::Abilities;
use crate::syntax::{Thinking, hermes};
use crate::{Message, Role};

/// How far down the unanswered calls a result's id is looked for.
const MAX_SEARCH: usize = 1024;

/// `messages` in an order and with roles that the template shows. `tools` are for a template that
/// has no syntax for them, and so needs them in a message.
pub(super) fn fit(
    messages: &[Message],
    tools: &[Value],
    able: &Abilities,
    thinking: Option<&Thinking>,
) -> Vec<Message> {
    let mut turns = pair(messages, thinking);
    let last_query = turns.iter().rposition(|turn| turn.message.role == Role::User);
    if able.syntax.is_none() && !tools.is_empty() {
        if turns.first().is_none_or(|turn| turn.message.role != Role::System) {
            turns.insert(0, Turn::new(Message::system("")));
        }
        append(&mut turns[0].message.content, &hermes::instructions(tools));
    }
    let mut fitted = Vec::new();
    for (index, turn) in turns.into_iter().enumerate() {
        match able.syntax {
            _ if turn.results.is_empty() => fitted.push(turn.message),
            Some(_) => turn.write_calls(&mut fitted, able, Some(index) > last_query),
            None => turn.write_calls_as_text(&mut fitted),
        }
    }
    place_instructions(fitted, able)
}

/// A message, with the result of each of its calls.
struct Turn {
    message: Message,
    results: Vec<Option<String>>,
}

/// Puts each result with its call, wherever it came. One with no call becomes the user's.
fn pair(messages: &[Message], thinking: Option<&Thinking>) -> Vec<Turn> {
    let mut turns: Vec<Turn> = Vec::new();
    let (mut caller, mut unanswered) = (0, VecDeque::<usize>::new());
    for mut message in messages.iter().cloned() {
        match message.role {
            Role::Tool => {
                let named = unanswered.iter().take(MAX_SEARCH).position(|&call| {
                    Some(&turns[caller].message.tool_calls[call].id)
                        == message.tool_call_id.as_ref()
                });
                match unanswered.remove(named.unwrap_or(0)) {
                    Some(call) => turns[caller].results[call] = Some(message.content),
                    None => turns.push(Turn::new(Message::user(hermes::result(&message.content)))),
                }
            }
            Role::Assistant => {
                lift_reasoning(&mut message, thinking);
                if !turns.last().is_some_and(|turn| turn.goes_on_with(&message)) {
                    turns.push(Turn::new(Message {
                        name: message.name.take(),
                        ..Message::assistant("")
                    }));
                    unanswered.clear();
                }
                caller = turns.len() - 1;
                let turn = &mut turns[caller];
                let known = turn.results.len();
                merge(&mut turn.message, message);
                turn.results.resize(turn.message.tool_calls.len(), None);
                unanswered.extend(known..turn.results.len());
            }
            Role::Developer => turns.push(Turn::new(Message { role: Role::System, ..message })),
            Role::System | Role::User => turns.push(Turn::new(message)),
        }
    }
    turns
}

/// Some clients send reasoning back as it was written, between tags at the start of the text.
fn lift_reasoning(message: &mut Message, thinking: Option<&Thinking>) {
    let split = thinking.and_then(|tags| {
        message.content.trim_start().strip_prefix(tags.open)?.split_once(tags.close)
    });
    if let Some((reasoning, text)) = split {
        append(&mut message.reasoning, reasoning.trim_matches('\n'));
        message.content = text.trim_start_matches('\n').to_owned();
    }
}

impl Turn {
    fn new(message: Message) -> Self {
        Self { message, results: Vec::new() }
    }

    /// Whether `next` is more of this reply, which some clients send piece by piece.
    fn goes_on_with(&self, next: &Message) -> bool {
        let own = &self.message;
        own.role == Role::Assistant
            && self.results.iter().all(Option::is_none)
            && (own.content.is_empty() || !own.tool_calls.is_empty() || !next.tool_calls.is_empty())
    }

    /// `current` tells whether the model is still working on the request that this served.
    fn write_calls(self, fitted: &mut Vec<Message>, able: &Abilities, current: bool) {
        let Self { mut message, results } = self;
        if !able.text_before_calls && !message.content.is_empty() {
            // Such templates show reasoning in its place, but only that of the current request.
            if current {
                append(&mut message.reasoning, &std::mem::take(&mut message.content));
            } else {
                message.reasoning.clear();
            }
        }
        let mut calls: Vec<_> = message.tool_calls.drain(..).zip(results).collect();
        for (index, (call, _)) in calls.iter_mut().enumerate() {
            let plain = call.id.len() == 9 && call.id.chars().all(|c| c.is_ascii_alphanumeric());
            if call.id.is_empty() || !(able.any_id || plain) {
                call.id = format!("c{:08}", (fitted.len() + index) % 100_000_000);
            }
        }
        for group in calls.chunks(if able.parallel_calls { calls.len() } else { 1 }) {
            let tool_calls = group.iter().map(|(call, _)| call.clone()).collect();
            let rest = std::mem::replace(&mut message, Message::assistant(""));
            fitted.push(Message { tool_calls, ..rest });
            fitted.extend(group.iter().filter_map(|(call, result)| {
                let name = Some(call.name.clone());
                Some(Message { name, ..Message::tool(&call.id, result.as_ref()?) })
            }));
        }
    }

    fn write_calls_as_text(self, fitted: &mut Vec<Message>) {
        let Self { mut message, results } = self;
        let calls = message.tool_calls.drain(..);
        let calls: Vec<_> =
            calls.map(|call| hermes::call(&call.name, &call.object().to_string())).collect();
        append(&mut message.content, &calls.join("\n"));
        fitted.push(message);
        let results: Vec<_> = results.iter().flatten().map(|text| hermes::result(text)).collect();
        if !results.is_empty() {
            fitted.push(Message::user(results.join("\n")));
        }
    }
}

/// Where the template cannot show a system message, it joins its neighbour on the user's side.
fn place_instructions(messages: Vec<Message>, able: &Abilities) -> Vec<Message> {
    let last = messages.iter().map(|message| message.role).rfind(|&role| role != Role::System);
    let leading = able.system_before.contains(&last.unwrap_or(Role::System));
    let mut placed: Vec<Message> = Vec::new();
    // Whether the last message was the system's, and now waits for the user's words.
    let mut recast = false;
    for message in messages {
        let before = placed.last().map(|last| last.role);
        let joins = match (message.role, before) {
            // A turn of its own would end the tool loop, in the eyes of the template or the model.
            (Role::System, Some(Role::Tool)) => true,
            (Role::System, Some(Role::System | Role::User)) => !able.late_system,
            (Role::User, _) => std::mem::take(&mut recast),
            _ => false,
        };
        match placed.last_mut() {
            Some(last) if joins => append(&mut last.content, &message.content),
            _ => {
                let shown = if before.is_none() { leading } else { able.late_system };
                recast = message.role == Role::System && !shown;
                placed.push(if recast { Message::user(message.content) } else { message });
            }
        }
    }
    placed
}

/// For the strictest templates: the user speaks first, then each side in turn, and nobody says
/// nothing. Calls and their results do not count as turns.
pub(super) fn alternate(messages: Vec<Message>) -> Vec<Message> {
    let mut turns: Vec<Message> = Vec::new();
    let mut due = Role::User;
    for mut message in messages {
        if message.role == Role::System && !turns.is_empty() {
            message.role = Role::User;
        }
        if let Some(last) = turns.last_mut().filter(|last| last.role == message.role)
            && message.role != Role::Tool
            && last.tool_calls.is_empty()
        {
            if !message.tool_calls.is_empty() {
                due = Role::Assistant;
            }
            merge(last, message);
            continue;
        }
        if matches!(message.role, Role::User | Role::Assistant) {
            if message.role != due {
                turns.push(Message::new(due, ""));
            }
            let replied = message.role == Role::Assistant && message.tool_calls.is_empty();
            due = if replied { Role::User } else { Role::Assistant };
        }
        turns.push(message);
    }
    if turns.iter().all(|turn| turn.role == Role::System) {
        turns.push(Message::user(""));
    }
    for turn in
        turns.iter_mut().filter(|turn| turn.content.is_empty() && turn.tool_calls.is_empty())
    {
        turn.content.push(' ');
    }
    turns
}

fn merge(message: &mut Message, next: Message) {
    append(&mut message.content, &next.content);
    append(&mut message.reasoning, &next.reasoning);
    message.tool_calls.extend(next.tool_calls);
}

fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}
