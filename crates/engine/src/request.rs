//! What a caller asks of the engine, and why it may be refused.

use volano_program::{Ban, Sampling, SequenceError, TokenId};

use crate::{Constraint, Image};

/// A prompt to continue.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// At least one token, and no more than the context holds.
    pub prompt: Vec<TokenId>,
    /// Stand-ins for runs of its tokens, in order. At least one token follows the last.
    pub images: Vec<Image>,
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
    /// Whether to report [`crate::Event::PromptLogprobs`]. Such a prompt is read whole, even if
    /// it is cached.
    pub prompt_logprobs: bool,
    /// Limits the reply's tokens, as a grammar does.
    pub constraint: Option<Box<dyn Constraint>>,
    /// Token positions at which a later prompt may part from this one: the ends of its messages.
    /// For windowed and recurrent layers, the cache keeps state near the first and the last few.
    /// They never change the answer.
    pub boundaries: Vec<usize>,
    /// The position at which a later prompt is expected to part from this one: just before the
    /// first reasoning that the template will drop. State is kept there however far back it is.
    pub fork: Option<usize>,
}

/// A request was refused before any work was done on it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RequestError {
    /// It has no tokens.
    #[error("the prompt is empty")]
    EmptyPrompt,
    /// It has more than the context holds.
    #[error("the prompt has {tokens} tokens, but the context holds {context}")]
    PromptTooLong {
        /// Those of the prompt.
        tokens: usize,
        /// Those that the context holds.
        context: usize,
    },
    /// It has images, and the scheduler has no [`crate::Gallery`].
    #[error("the prompt has an image, but the engine has no vision tower")]
    NoTower,
    /// An image is too large for the tower, or for the one step that must read it.
    #[error("an image needs {tokens} tokens at once, but the limit is {most}")]
    ImageTooLong {
        /// Those that it needs.
        tokens: usize,
        /// Those that there is room for.
        most: usize,
    },
    /// An image does not lie inside the prompt, after the others.
    #[error("the image at index {0} is empty, overlaps the one before it, or ends the prompt")]
    MisplacedImage(usize),
    /// A setting or a token is out of range.
    #[error(transparent)]
    Settings(#[from] SequenceError),
    /// It could be taken later.
    #[error("the queue is full, with {limit} requests waiting; try again shortly")]
    QueueFull {
        /// How many may wait.
        limit: usize,
    },
    /// [`crate::Engine::drain`] was called.
    #[error("the engine is shutting down")]
    Draining,
}
