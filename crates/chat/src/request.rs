//! What a caller asks for.

use serde_json::Value;
use volano_program::{Sampling, Sequence, TokenId};

use crate::{Conversation, Message, RequestError};

/// A prompt, and how to answer it.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// What to answer or continue.
    pub prompt: Prompt,
    /// What the text must look like, which a grammar enforces.
    pub format: ResponseFormat,
    /// Changes to the model's own sampling settings.
    pub sampling: SamplingOptions,
    /// The longest reply. It also ends when the context is full.
    pub max_tokens: Option<usize>,
    /// The longest reasoning. After that the model is made to close it, and goes on to its answer.
    pub reasoning_budget: Option<usize>,
    /// The reply ends just before the first of these to be completed in its text.
    pub stop: Vec<String>,
    /// Whether to go on past the model's end of turn. A grammar still ends the reply.
    pub ignore_eos: bool,
    /// How many of the likeliest tokens to report beside each chosen or scored one.
    pub top_logprobs: usize,
    /// Whether to report [`crate::Event::PromptLogprobs`].
    pub prompt_logprobs: bool,
}

impl Request {
    /// The most stop strings.
    pub const MAX_STOPS: usize = 64;
    /// The longest stop string.
    pub const MAX_STOP_BYTES: usize = 4096;

    /// Asks for the assistant's next message.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { prompt: Prompt::Chat(messages.into_iter().collect()), ..Self::default() }
    }

    /// Asks for what follows `text`.
    pub fn raw(text: impl Into<String>) -> Self {
        Self { prompt: Prompt::Raw(text.into()), ..Self::default() }
    }

    /// Refuses too many stop strings, or one that is empty or too long. It needs no model.
    pub fn check_stops(&self) -> Result<(), RequestError> {
        if self.stop.len() > Self::MAX_STOPS {
            return Err(RequestError::TooManyStops(self.stop.len()));
        }
        self.stop.iter().try_for_each(|stop| match stop.len() {
            1..=Self::MAX_STOP_BYTES => Ok(()),
            bytes => Err(RequestError::StopLength(bytes)),
        })
    }
}

/// What the model reads.
#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    /// Messages for the model's template. Control tokens spelt out in them stay text.
    Chat(Conversation),
    /// Text with no template. Control tokens spelt out in it count.
    Raw(String),
    /// Token ids, with nothing added.
    Tokens(Vec<TokenId>),
}

impl Default for Prompt {
    fn default() -> Self {
        Self::Chat(Conversation::default())
    }
}

/// What the text of a reply must look like. Reasoning comes before it, and is free.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ResponseFormat {
    /// Anything.
    #[default]
    Text,
    /// Any JSON object.
    JsonObject,
    /// JSON that fits a schema.
    JsonSchema {
        /// The schema.
        schema: Value,
        /// Whether to refuse the keywords that no grammar can express, such as `not` and
        /// `uniqueItems`. Otherwise those are left to the model.
        strict: bool,
    },
    /// A whole match of a regular expression, in the syntax of the `regex` crate.
    Regex(String),
    /// A sentence of a grammar, in llguidance's dialect of Lark.
    Lark(String),
}

/// The settings of [`Sampling`], where `None` keeps the model's default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingOptions {
    /// Zero always takes the likeliest token.
    pub temperature: Option<f32>,
    /// See [`Sampling::top_k`].
    pub top_k: Option<u32>,
    /// See [`Sampling::top_p`].
    pub top_p: Option<f32>,
    /// See [`Sampling::min_p`].
    pub min_p: Option<f32>,
    /// See [`Sampling::repetition_penalty`].
    pub repetition_penalty: Option<f32>,
    /// See [`Sampling::frequency_penalty`].
    pub frequency_penalty: Option<f32>,
    /// See [`Sampling::presence_penalty`].
    pub presence_penalty: Option<f32>,
    /// See [`Sampling::logit_bias`].
    pub logit_bias: Option<Vec<(TokenId, f32)>>,
    /// The same seed gives the same reply. `None` takes a fresh one.
    pub seed: Option<u64>,
}

impl SamplingOptions {
    /// Refuses a setting that is out of range for a model with this many tokens.
    pub fn check(&self, vocabulary: usize) -> Result<(), RequestError> {
        let sequence =
            Sequence { sampling: self.over(&Sampling::default()), ..Sequence::default() };
        Ok(sequence.validate(vocabulary).map_err(volano_engine::RequestError::from)?)
    }

    pub(crate) fn over(&self, defaults: &Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            logit_bias: self.logit_bias.as_ref().unwrap_or(&defaults.logit_bias).clone(),
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..)),
        }
    }
}
