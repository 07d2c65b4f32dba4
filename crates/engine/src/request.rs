//! What a caller asks of the engine, and why it may be refused.

use volano_program::{Ban, Sampling, SequenceError, TokenId};

/// A prompt to continue.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// At least one token, and no more than the context holds.
    pub prompt: Vec<TokenId>,
    /// How to choose tokens.
    pub sampling: Sampling,
    /// Tokens never to sample.
    pub bans: Vec<Ban>,
    /// The reply ends with the first of these that is sampled.
    pub end_tokens: Vec<TokenId>,
    /// The longest reply. It also ends when the context is full.
    pub max_tokens: Option<usize>,
    /// How many of the likeliest tokens to report beside each sampled or scored one.
    pub alternatives: usize,
    /// Whether to report [`crate::Event::PromptLogprobs`].
    pub prompt_logprobs: bool,
}

/// A request was refused before any work was done on it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum RequestError {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("the prompt has {tokens} tokens, but the context holds {context}")]
    PromptTooLong { tokens: usize, context: usize },
    #[error(transparent)]
    Settings(#[from] SequenceError),
}
