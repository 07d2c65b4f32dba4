//! A small template and vocabulary in each family's syntax, and replies cut into tokens.

use serde_json::{Value, json};
use volano_chat::{
    Conversation, Event, Finish, FinishReason, Message, Prompt, Request, Tool, ToolChoice,
};
use volano_checkpoint::{Text, TokenType};
use volano_program::TokenId;

use crate::fixture::*;
use crate::scripted::Scripted;

#[derive(Clone, Copy, Debug)]
pub struct Family {
    /// Jinja for the call `f`, or nothing if the template knows no tools.
    call: &'static str,
    /// Jinja for what follows the last message.
    opening: &'static str,
    special: &'static [&'static str],
    markup: &'static [&'static str],
}

pub const HERMES: Family = Family {
    call: "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    opening: "{% if enable_thinking is false %}<think></think>{% endif %}",
    special: &[],
    markup: &["<tool_call>", "</tool_call>", "</think>"],
};
pub const XML: Family = Family {
    call: "<tool_call>\n<function={{ f.name }}>{{ f.arguments | items | list }}</tool_call>",
    opening: "<think>\n{# </think> #}",
    ..HERMES
};
pub const HARMONY: Family = Family {
    call: " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments }}",
    opening: "{# <|channel|>analysis<|message|> #}{{ reasoning_effort }}<|end|><|start|>assistant",
    special: &["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"],
    markup: &[],
};
pub const GEMMA: Family = Family {
    call: "<|tool_call>call:{{ f.name }}{{ f.arguments }}<tool_call|>",
    opening: "{# <|channel>thought <channel|> <|\"|> #}",
    special: &[],
    markup: &["<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel>", "<channel|>"],
};
pub const LLAMA: Family = Family {
    call: "<|end_header_id|>\n\n{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
    opening: "",
    special: &["<|end_header_id|>", "<|python_tag|>"],
    markup: &[],
};
pub const MISTRAL: Family = Family {
    call: "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments }}",
    opening: "{# [THINK] #}",
    special: &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
    markup: &[],
};
pub const MISTRAL_IDS: Family =
    Family { call: "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ f.arguments }}", ..MISTRAL };
pub const MISTRAL_LIST: Family = Family { call: "[TOOL_CALLS]{{ [f] | tojson }}", ..MISTRAL };
pub const TOOLLESS: Family = Family { call: "", opening: "", special: &[], markup: &[] };

impl Family {
    /// The model's files, with `words` as further tokens.
    pub fn text(&self, words: &[&[u8]]) -> Text {
        let mut vocabulary = byte_level();
        for (tokens, kind) in
            [(self.special, TokenType::Control), (self.markup, TokenType::UserDefined)]
        {
            vocabulary.tokens.extend(tokens.iter().map(ToString::to_string));
            vocabulary.types.extend(tokens.iter().map(|_| kind));
        }
        for word in words {
            let word = word.iter().map(|&byte| &*vocabulary.tokens[byte as usize]).collect();
            if !vocabulary.tokens.contains(&word) {
                vocabulary.tokens.push(word);
                vocabulary.types.push(TokenType::Normal);
            }
        }
        let Self { call, opening, .. } = self;
        let tools = if call.is_empty() { "" } else { "{{ tools | tojson if tools }}" };
        let template = format!(
            "{tools}{{% for m in messages %}}<|open|>{{{{ m.role }}}}:{{{{ m.reasoning_content }}}}\
             {{{{ m.content }}}}{{% for f in m.tool_calls | map(attribute='function') %}}{call}\
             {{% endfor %}}<|close|>{{% endfor %}}<|open|>{opening}"
        );
        gguf(vocabulary, &template)
    }

    pub fn model(&self) -> Scripted {
        Scripted::new(&self.text(&[]), 320, 4096)
    }

    /// What the model makes of `request` if it says `reply`, which must not depend on where tokens
    /// begin: they are tried in every width up to 4, at every offset, and cut once at every byte.
    pub fn parse(&self, request: &Request, reply: &str) -> (Message, FinishReason) {
        let single = self.model();
        let tokenizer = single.chat.codec().tokenizer();
        let tokens = tokenizer.encode(reply).unwrap();
        let runs = tokens.chunk_by(|a, b| *a < BOS && *b < BOS);
        let runs: Vec<(TokenId, Vec<u8>)> = runs
            .map(|run| (run[0], run.iter().flat_map(|&id| tokenizer.bytes(id)).collect()))
            .collect();
        let longest = runs.iter().map(|(_, bytes)| bytes.len()).max().unwrap();
        let even = (1..=4).flat_map(|width| (0..width).map(move |offset| (offset, width)));
        let cuts: Vec<_> = even.chain((0..longest).map(|offset| (offset, longest))).collect();
        let texts = || runs.iter().filter(|(first, _)| *first < BOS);
        let words =
            cuts.iter().flat_map(|&cut| texts().flat_map(move |(_, bytes)| chunks(bytes, cut)));
        let words: Vec<_> = words.collect();
        let vocabulary = 320 + words.iter().collect::<std::collections::HashSet<_>>().len();
        let model = Scripted::new(&self.text(&words), vocabulary, 4096);
        let ids: std::collections::HashMap<_, _> = (0..vocabulary as TokenId)
            .map(|id| (model.chat.codec().tokenizer().bytes(id), id))
            .collect();
        let mut outcomes = cuts.iter().map(|&cut| {
            let script = runs.iter().flat_map(|(first, bytes)| match *first {
                ..BOS => chunks(bytes, cut).map(|word| ids[word]).collect(),
                control => vec![control],
            });
            let (message, finish) =
                answer(&model, request, &script.chain([CLOSE]).collect::<Vec<_>>());
            (message, finish.reason)
        });
        let first = outcomes.next().unwrap();
        outcomes.for_each(|outcome| assert_eq!(outcome, first));
        first
    }
}

fn chunks(bytes: &[u8], (offset, width): (usize, usize)) -> impl Iterator<Item = &[u8]> {
    let (head, tail) = bytes.split_at(offset.min(bytes.len()));
    [head].into_iter().chain(tail.chunks(width)).filter(|chunk| !chunk.is_empty())
}

/// The tokens of `reply`, and an end of turn.
pub fn script(model: &Scripted, reply: &str) -> Vec<TokenId> {
    [model.chat.codec().tokenizer().encode(reply).unwrap(), vec![CLOSE]].concat()
}

/// What the model makes of `request` if it says `script`.
pub fn answer(model: &Scripted, request: &Request, script: &[TokenId]) -> (Message, Finish) {
    let mut events = Vec::from_iter(model.submit(request, script).unwrap().map(Result::unwrap));
    let Some(Event::Finished(finish)) = events.pop() else { panic!("the reply has no finish") };
    (assemble(&events, &finish.reason), finish)
}

/// A reply as a message, with the ids of its calls left out. Its events must be in order.
pub fn assemble(events: &[Event], reason: &FinishReason) -> Message {
    let (mut message, mut open) = (Message::assistant(""), None);
    for event in events {
        match event {
            Event::CallStart { index, id, .. } => {
                assert_eq!((*index, id.len()), (message.tool_calls.len(), 9));
                open = Some(*index);
            }
            Event::CallArguments { index, json } => {
                assert!(open == Some(*index) && !json.is_empty())
            }
            Event::CallEnd { index } => assert_eq!(open.take(), Some(*index)),
            _ => {}
        }
        message.absorb(event);
    }
    assert!(open.is_none() || !matches!(reason, FinishReason::ToolCalls | FinishReason::EndOfTurn));
    message.tool_calls.iter_mut().for_each(|call| call.id.clear());
    message
}

/// A message's calls, as pairs of a name and arguments.
pub fn calls(message: &Message) -> Value {
    let arguments = |json| serde_json::from_str::<Value>(json).unwrap();
    message.tool_calls.iter().map(|call| json!([call.name, arguments(&call.arguments)])).collect()
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.to_owned(), parameters, ..Tool::default() }
}

pub fn tools() -> Vec<Tool> {
    let properties = json!({
        "text": { "type": "string" },
        "line": { "type": "integer" },
        "flags": { "type": "array", "items": { "$ref": "#/$defs/flag" } },
        "note": { "type": ["string", "null"] },
    });
    let definitions = json!({ "flag": { "type": "boolean" } });
    let edit = json!({ "type": "object", "properties": properties, "required": ["text"], "$defs": definitions });
    vec![tool("edit", edit), tool("now", Value::Null)]
}

/// A request with [`tools`], after `change`.
pub fn asking(change: impl FnOnce(&mut Conversation)) -> Request {
    let mut conversation =
        Conversation { tools: tools(), ..[Message::user("Go")].into_iter().collect() };
    change(&mut conversation);
    Request { prompt: Prompt::Chat(conversation), max_tokens: Some(600), ..Request::default() }
}

pub fn choosing(choice: ToolChoice) -> Request {
    asking(|conversation| conversation.tool_choice = choice)
}

/// In each syntax, a call of `edit` with [`edit_arguments`], after the reasoning `Hm.` if it has any.
pub const EDITS: [(Family, &str); 9] = [
    (
        HERMES,
        "<think>\nHm.\n</think>\n\n<tool_call>\n{\"name\": \"edit\", \"arguments\": {\"text\": \"  é\\\"}\\n\", \"line\": 7, \"flags\": [true]}}\n</tool_call>",
    ),
    (
        TOOLLESS,
        "<tool_call>\n{\"name\": \"edit\", \"arguments\": {\"text\": \"  é\\\"}\\n\", \"line\": 7, \"flags\": [true]}}\n</tool_call>",
    ),
    (
        XML,
        "Hm.\n</think>\n\n<tool_call>\n<function=edit>\n<parameter=text>\n  é\"}\n\n</parameter>\n<parameter=line>\n7\n</parameter>\n<parameter=flags>\n[true]\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{\"text\":\"  é\\\"}\\n\",\"line\":7,\"flags\":[true]}",
    ),
    (
        GEMMA,
        "<|channel>thought\nHm.\n<channel|><|tool_call>call:edit{flags:[true],line:7,text:<|\"|>  é\"}\n<|\"|>}<tool_call|>",
    ),
    (LLAMA, r#"{"name": "edit", "parameters": {"text": "  é\"}\n", "line": 7, "flags": [true]}}"#),
    (
        MISTRAL,
        r#"[THINK]Hm.[/THINK][TOOL_CALLS]edit[ARGS]{"text": "  é\"}\n", "line": 7, "flags": [true]}"#,
    ),
    (
        MISTRAL_IDS,
        r#"[TOOL_CALLS]edit[CALL_ID]a1b2c3d4e[ARGS]{"text": "  é\"}\n", "line": 7, "flags": [true]}"#,
    ),
    (
        MISTRAL_LIST,
        r#"[TOOL_CALLS][{"name": "edit", "arguments": {"text": "  é\"}\n", "line": 7, "flags": [true]}}]"#,
    ),
];

pub fn edit_arguments() -> Value {
    json!({ "text": "  é\"}\n", "line": 7, "flags": [true] })
}
