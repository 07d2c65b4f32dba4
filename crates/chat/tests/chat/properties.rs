//! What holds for the parse of any reply. The fuzzer drives these functions too.
//!
//! An input's first bytes choose a family and a request. Each three after them edit a sound reply.

use std::sync::{Arc, LazyLock};

use volano_chat::{Codec, Conversation, Event, FinishReason, Message, Tokenizer, ToolChoice};
use volano_checkpoint::{TokenType, TokenizerData};
use volano_program::TokenId;

use crate::families::{EDITS, Family, GEMMA, HARMONY, HERMES, MISTRAL, XML, assemble, tools};
use crate::fixture::{BOS, CLOSE};

/// Tokens of several characters, separated by `|`.
const WORDS: &str = "{\"|\"}|\": |\", \"|}}|\\\"|\\u00|\\ud83e|\n\n|é|name|arguments|parameters|edit|\
    now|text|line|true|None|call:|<function=|</function>|<parameter=|</parameter>|<tool_call>|\
    </tool_call>|analysis|commentary|final|assistant| to=functions.|json|thought";

type Parse = Box<dyn Fn(&[TokenId]) -> (Vec<Event>, FinishReason) + Send + Sync>;

struct Subject {
    tokenizer: Arc<Tokenizer>,
    types: Vec<TokenType>,
    /// One for each kind of request. The first has tools and leaves calls to the model.
    parsers: [Parse; 4],
    /// The tokens that are more than a byte, but for the end of a turn.
    long_tokens: Vec<TokenId>,
}

impl Subject {
    fn new(family: Family) -> Self {
        let words = Vec::from_iter(WORDS.split('|').map(str::as_bytes));
        let text = family.text(&words);
        let codec = Codec::new(&text).unwrap();
        let TokenizerData::Gguf(vocabulary) = text.tokenizer else { unreachable!() };
        let base = Conversation { tools: tools(), ..[Message::user("Go")].into_iter().collect() };
        let parsers = [
            base.clone(),
            Conversation { single_call: true, ..base.clone() },
            Conversation { tool_choice: ToolChoice::Required, ..base.clone() },
            Conversation { tools: Vec::new(), ..base },
        ];
        Self {
            parsers: parsers.map(|request| Box::new(codec.reply_parser(request).unwrap()) as Parse),
            long_tokens: (BOS..vocabulary.types.len() as TokenId)
                .filter(|&id| id != CLOSE)
                .collect(),
            tokenizer: codec.tokenizer().clone(),
            types: vocabulary.types,
        }
    }

    fn encode(&self, text: &str) -> Vec<TokenId> {
        self.tokenizer.encode(text).unwrap()
    }

    fn edit(&self, mut tokens: Vec<TokenId>, edits: &[u8]) -> Vec<TokenId> {
        for &[action, place, value] in edits.as_chunks().0.iter().take(64) {
            let (start, size) = (usize::from(place) % (tokens.len() + 1), usize::from(value));
            let run = start..tokens.len().min(start + size % 64);
            match action % 8 {
                0 => drop(tokens.drain(run)),
                1 => tokens.extend_from_within(run),
                2 => tokens.truncate(start),
                3 | 4 => tokens.insert(start, value.into()),
                _ => tokens.insert(start, self.long_tokens[size % self.long_tokens.len()]),
            }
        }
        tokens
    }

    /// The events must be in order, and the same whether text comes in words or in bytes.
    fn parse(&self, request: usize, tokens: &[TokenId]) -> (Message, FinishReason) {
        let bytes = tokens.iter().flat_map(|&id| match self.types[id as usize] {
            TokenType::Normal => self.tokenizer.bytes(id).into_iter().map(TokenId::from).collect(),
            _ => vec![id],
        });
        let [in_words, in_bytes] = [tokens, &Vec::from_iter(bytes)].map(|tokens| {
            let (events, reason) = self.parsers[request](tokens);
            (assemble(&events, &reason), reason)
        });
        assert_eq!(in_words, in_bytes, "{:?}", self.tokenizer.decode(tokens));
        in_words
    }
}

/// Parses a call that has been tampered with.
pub fn tool_calls(input: &[u8]) -> Option<FinishReason> {
    static SUBJECTS: LazyLock<[(Subject, Vec<TokenId>); EDITS.len()]> = LazyLock::new(|| {
        EDITS.map(|(family, reply)| {
            let subject = Subject::new(family);
            let reply = subject.encode(reply);
            (subject, reply)
        })
    });
    let (&[family, request], edits) = input.split_first_chunk()?;
    let (subject, reply) = &SUBJECTS[usize::from(family) % SUBJECTS.len()];
    let mut tokens = subject.edit(reply.clone(), edits);
    let is_cut_short = request >= 192;
    tokens.extend((!is_cut_short).then_some(CLOSE));
    let (message, reason) = subject.parse(usize::from(request % 4), &tokens);
    match reason {
        FinishReason::ToolCalls | FinishReason::BrokenCall => assert_ne!(message.tool_calls, []),
        FinishReason::EndOfTurn => assert_eq!(message.tool_calls, []),
        _ => assert!(is_cut_short),
    }
    assert!(message.tool_calls.iter().all(|call| !call.name.is_empty()), "{message:?}");
    Some(reason)
}

/// Whatever stands between the tags is reasoning and nothing else, even if it looks like a call.
pub fn reasoning(input: &[u8]) -> Option<Message> {
    const ANSWER: &str = "<|end|><|start|>assistant<|channel|>final<|message|>";
    static SUBJECTS: LazyLock<[(Subject, [Vec<TokenId>; 3]); 5]> = LazyLock::new(|| {
        let families = [
            (HERMES, ["<think>", EDITS[0].1, "</think>"]),
            (XML, ["", EDITS[2].1, "</think>"]),
            (HARMONY, ["<|channel|>analysis<|message|>", EDITS[3].1, ANSWER]),
            (GEMMA, ["<|channel>thought", EDITS[4].1, "<channel|>"]),
            (MISTRAL, ["[THINK]", EDITS[6].1, "[/THINK]"]),
        ];
        families.map(|(family, texts)| {
            let subject = Subject::new(family);
            let texts = texts.map(|text| subject.encode(text));
            (subject, texts)
        })
    });
    let (&[family, request], edits) = input.split_first_chunk()?;
    let (subject, [open, draft, close]) = &SUBJECTS[usize::from(family) % SUBJECTS.len()];
    let mut thought = subject.edit(draft.clone(), edits);
    thought.retain(|id| *id < BOS || !close.contains(id));
    let tokens = [open, &thought, close, &vec![b'!'.into(), CLOSE]].map(Vec::as_slice).concat();
    let (message, reason) = subject.parse([0, 3][usize::from(request % 2)], &tokens);

    let runs = thought.split(|&id| subject.tokenizer.is_special(id));
    let bytes =
        runs.map(|run| Vec::from_iter(run.iter().flat_map(|&id| subject.tokenizer.bytes(id))));
    let expected: String =
        bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).collect();
    assert_eq!(message.reasoning.trim_matches('\n'), expected.trim_matches('\n'));
    assert_eq!((&*message.content, reason), ("!", FinishReason::EndOfTurn), "{expected:?}");
    Some(message)
}

#[cfg(test)]
fn inputs() -> impl Iterator<Item = Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(0);
    (0..4000).map(move |case| (0..2 + 3 * (case % 12)).map(|_| rng.u8(..)).collect())
}

#[test]
fn any_reply_has_one_parse() {
    use FinishReason::{BrokenCall, EndOfTurn, MaxTokens, ToolCalls};
    let reasons = Vec::from_iter(inputs().filter_map(|input| tool_calls(&input)));
    for wanted in [BrokenCall, EndOfTurn, MaxTokens, ToolCalls] {
        assert!(reasons.iter().filter(|reason| **reason == wanted).count() > 100, "{wanted:?}");
    }
}

#[test]
fn any_reasoning_comes_out_whole() {
    let messages = inputs().filter_map(|input| reasoning(&input));
    assert!(messages.filter(|message| message.reasoning.contains("edit")).count() > 1000);
}
