//! What a checkpoint says about text: its tokenizer, templates, end tokens and sampling defaults.

use std::collections::BTreeMap;

use serde_json::Value;
use volano_program::{Sampling, TokenId};

use crate::{CheckpointError, Config, Field};

/// All that is needed to turn messages into tokens and back.
#[derive(Clone, Debug)]
pub struct Text {
    /// The vocabulary and its rules.
    pub tokenizer: TokenizerData,
    /// Jinja sources by name. A lone template is named [`Self::DEFAULT_TEMPLATE`].
    pub templates: BTreeMap<String, String>,
    /// The strings of special tokens, by the names that templates use, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    /// Every id that any of the model's files says ends a turn, ascending.
    pub end_tokens: Vec<TokenId>,
    /// More such tokens, which the files give only by their spelling.
    pub end_strings: Vec<String>,
    /// The settings that the model's makers recommend, and neutral ones where they are silent.
    /// If they recommend no sampling at all it is greedy, as in transformers.
    pub sampling: Sampling,
}

impl Text {
    /// The name of the template for plain chat.
    pub const DEFAULT_TEMPLATE: &str = "default";
}

/// A tokenizer, as the checkpoint stores it.
#[derive(Clone, Debug)]
pub enum TokenizerData {
    /// The contents of `tokenizer.json`, without a byte-order mark.
    Json(String),
    /// The `tokenizer.ggml.*` metadata of a GGUF file.
    Gguf(GgufVocabulary),
}

/// The vocabulary of a GGUF file. A flag that is `None` takes the default of its `model`.
#[derive(Clone, Debug, Default)]
pub struct GgufVocabulary {
    /// The algorithm, such as `gpt2` (byte-level BPE) or `llama` (SentencePiece).
    pub model: String,
    /// The name of the rule that splits text into words, such as `qwen2`.
    pub pre: Option<String>,
    /// Each id's token.
    pub tokens: Vec<String>,
    /// One for each token.
    pub types: Vec<TokenType>,
    /// One for each token, or none at all.
    pub scores: Vec<f32>,
    /// Pairs of tokens with a space between them, in the order in which they merge.
    pub merges: Vec<String>,
    /// The token that starts a text. Like the next two, it indexes `tokens`.
    pub bos: Option<TokenId>,
    /// The token that ends a text.
    pub eos: Option<TokenId>,
    /// The token for what the vocabulary cannot spell.
    pub unknown: Option<TokenId>,
    /// Whether raw text is given a leading `bos`.
    pub add_bos: Option<bool>,
    /// Whether raw text is given a trailing `eos`.
    pub add_eos: Option<bool>,
    /// Whether text is given a leading space.
    pub add_space_prefix: Option<bool>,
}

/// The role of a token in a [`GgufVocabulary`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenType {
    /// A piece of ordinary text.
    Normal,
    /// Stands for what the vocabulary cannot spell.
    Unknown,
    /// A marker that is not text, such as the end of a turn.
    Control,
    /// Text that is matched whole, before splitting.
    UserDefined,
    /// Padding of the vocabulary.
    Unused,
    /// One byte, spelt `<0xAB>`.
    Byte,
}

/// One token id or a list of them. Some files write -1 for none.
pub(crate) struct Ids(pub Vec<TokenId>);

impl Field for Ids {
    fn expected() -> String {
        "a token id or a list of them".to_owned()
    }

    fn parse(value: &Value) -> Option<Self> {
        let ids = i64::parse(value).map(|id| vec![id]).or_else(|| Vec::parse(value))?;
        Some(Self(ids.into_iter().filter_map(|id| id.try_into().ok()).collect()))
    }
}

/// Reads the settings under the keys that a format has for them. Unless it says whether to
/// `sample`, a temperature or a cut-off implies that.
pub(crate) fn recommended_sampling(
    config: &Config,
    [temperature, top_k, top_p, min_p, repetition_penalty]: [&str; 5],
    sample: Option<bool>,
) -> Result<Sampling, CheckpointError> {
    let implied = [temperature, top_k, top_p, min_p].iter().any(|key| config.raw(key).is_some());
    let temperature = config.get(temperature)?.unwrap_or(1.0);
    Ok(Sampling {
        temperature: if sample.unwrap_or(implied) { temperature } else { 0.0 },
        // A negative count means no cut-off.
        top_k: config.get::<i64>(top_k)?.and_then(|k| k.try_into().ok()).unwrap_or(0),
        top_p: config.get(top_p)?.unwrap_or(1.0),
        min_p: config.get(min_p)?.unwrap_or(0.0),
        repetition_penalty: config.get(repetition_penalty)?.unwrap_or(1.0),
        ..Sampling::default()
    })
}
