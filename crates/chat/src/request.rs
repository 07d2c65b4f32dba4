//! What a caller asks for.

use serde::Serialize;
use serde_json::{Map, Value};
use volano_program::{Sampling, TokenId};

/// A prompt, and how to answer it.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// What to answer or continue.
    pub prompt: Prompt,
    /// Changes to the model's own sampling settings.
    pub sampling: SamplingOptions,
    /// The longest reply. It also ends when the context is full.
    pub max_tokens: Option<usize>,
    /// The reply ends just before the first of these to be completed.
    pub stop: Vec<String>,
    /// Whether to go on past the model's end of turn.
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

/// All that a chat template is given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// Oldest first.
    pub messages: Vec<Message>,
    /// More variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl FromIterator<Message> for Conversation {
    fn from_iter<I: IntoIterator<Item = Message>>(messages: I) -> Self {
        Self { messages: messages.into_iter().collect(), variables: Map::new() }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What they say.
    pub content: String,
    /// Other fields that the template reads, such as `name` or `reasoning_content`.
    pub fields: Map<String, Value>,
}

impl Message {
    /// A message with nothing but text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), fields: Map::new() }
    }

    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// What the model replied.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }
}

/// The speaker of a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Whoever instructs the model.
    System,
    /// Whoever talks to it.
    User,
    /// The model.
    Assistant,
    /// A tool that the model called.
    Tool,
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
