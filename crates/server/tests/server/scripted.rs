//! A model that says what it is told to, under the real engine and sampler.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use volano_chat::{Chat, Codec};
use volano_checkpoint::{
    Framing, GgufVocabulary, ImageFormat, Resampling, Sizing, Text, TokenType, TokenizerData,
};
use volano_engine::{Engine, Gallery, Scheduler};
use volano_program::host::{HostBackend, Span};
use volano_program::reference::Reference;
use volano_program::{BackendError, Capacity, Device, PAGE_TOKENS, PageId, Sampling, TokenId};
use volano_suite::{Decoder, Puppet, TowerShape, byte_tokens};

pub const CONTEXT: usize = 4096;
pub const SLOTS: usize = 4;
pub const QUEUE: usize = 2;

/// Each byte is its own id, and these follow.
const CONTROLS: [&str; 3] = ["<s>", "<|im_start|>", "<|im_end|>"];
const TAGS: [&str; 5] = ["<think>", "</think>", "<tool_call>", "</tool_call>", IMAGE];
const IMAGE: &str = "<|image|>";
pub const BOS: TokenId = 256;
pub const END: TokenId = 258;
const VOCABULARY: usize = 256 + CONTROLS.len() + TAGS.len();

#[derive(Default)]
pub struct Script {
    /// Every reply. What follows its end is its start.
    pub reply: Vec<TokenId>,
    /// The last prompt that was answered.
    pub heard: Vec<TokenId>,
    /// Positions computed so far.
    pub work: usize,
    /// While set, no step ends.
    pub paused: bool,
    pub step_time: Duration,
    pub broken: bool,
}

#[derive(Clone, Default)]
pub struct Scripted {
    script: Arc<Mutex<Script>>,
    sees: bool,
    /// The tokens stand in for keys and values, so a wrong page gives a wrong prompt.
    pages: HashMap<PageId, [TokenId; PAGE_TOKENS]>,
}

impl Scripted {
    /// One with a tower, for which each square of eight pixels is a token.
    pub fn seeing() -> Self {
        Self { sees: true, ..Self::default() }
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }

    /// Starts an engine whose cache holds one context.
    pub fn chat(&self) -> Chat {
        let program = Decoder { layers: 1, vocabulary: VOCABULARY, ..Decoder::default() }.program();
        let capacity = Capacity {
            slots: SLOTS,
            context: CONTEXT,
            pages: CONTEXT / PAGE_TOKENS,
            prompt_tokens: PAGE_TOKENS,
            ..Reference.preferred_capacity()
        };
        let mut model = self.clone();
        let kernels = Puppet(move |spans: &[Span<'_>]| model.forward(spans));
        let backend = Box::new(HostBackend::new(kernels, &program, &capacity));
        let mut scheduler = Scheduler::new(backend, &program, &capacity);
        let mut codec = Codec::new(&text()).unwrap();
        if self.sees {
            let tower = TowerShape::default().tower();
            let encoder = Reference.load_tower(&tower, &|_| {}).unwrap();
            scheduler = scheduler.with_gallery(Gallery::spawn(encoder, &tower).unwrap());
            let [marker, placeholder, before, after] = [IMAGE, IMAGE, "", ""].map(String::from);
            let format = ImageFormat {
                sizing: Sizing::Within { least: 1, most: 1 << 20 },
                resampling: Resampling::Bicubic,
                framing: Framing { marker, placeholder, before, after, read_as: None },
            };
            codec = codec.with_images(format, tower.tiling());
        }
        Chat::new(codec, Engine::spawn(scheduler).unwrap().with_queue_limit(QUEUE))
    }

    fn forward(&mut self, spans: &[Span<'_>]) -> Result<Vec<f32>, BackendError> {
        while self.script().paused {
            thread::sleep(Duration::from_millis(1));
        }
        let step_time = self.script().step_time;
        thread::sleep(step_time);
        let mut script = self.script.lock().unwrap();
        if script.broken {
            return Err(BackendError::Device("it fell off the bus".into()));
        }
        let mut logits = Vec::new();
        for span in spans {
            script.work += span.tokens.len();
            for (at, &token) in (span.position..).zip(&span.tokens) {
                let page = self.pages.entry(span.pages[at / PAGE_TOKENS]).or_insert([0; _]);
                page[at % PAGE_TOKENS] = token;
            }
            let end = span.position + span.tokens.len();
            let all: Vec<_> = span.pages.iter().flat_map(|page| self.pages[page]).collect();
            for length in end + 1 - span.outputs..=end {
                let next = script.next_after(&all[..length]);
                logits.extend((0..VOCABULARY as TokenId).map(|id| match id {
                    _ if id == next => 8.0,
                    // Where a grammar forbids the script, white space must not go on for ever.
                    0..=32 => -1.0,
                    _ => 0.0,
                }));
            }
        }
        Ok(logits)
    }
}

impl Script {
    fn next_after(&mut self, tokens: &[TokenId]) -> TokenId {
        let said = (0..self.reply.len()).rfind(|&said| tokens.ends_with(&self.reply[..said]));
        if said == Some(0) {
            self.heard = tokens.to_vec();
        }
        said.map_or(END, |said| self.reply[said])
    }
}

fn text() -> Text {
    let types = [(TokenType::Normal, 256), (TokenType::Control, 3), (TokenType::UserDefined, 5)];
    let named = CONTROLS.into_iter().chain(TAGS).map(String::from);
    let vocabulary = GgufVocabulary {
        model: "gpt2".to_owned(),
        pre: Some("llama-bpe".to_owned()),
        tokens: byte_tokens().into_iter().chain(named).collect(),
        types: types.into_iter().flat_map(|(kind, count)| vec![kind; count]).collect(),
        bos: Some(BOS),
        ..GgufVocabulary::default()
    };
    let special_tokens = [("bos_token", "<s>"), ("eos_token", "<|im_end|>")];
    Text {
        tokenizer: TokenizerData::Gguf(vocabulary),
        templates: [(Text::DEFAULT_TEMPLATE.into(), include_str!("template.jinja").into())].into(),
        special_tokens: special_tokens.map(|(name, text)| (name.into(), text.into())).into(),
        end_tokens: Vec::new(),
        end_strings: Vec::new(),
        sampling: Sampling { temperature: 0.0, ..Sampling::default() },
    }
}
