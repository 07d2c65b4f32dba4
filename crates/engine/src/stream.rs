//! What comes back for a request.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use flume::{Receiver, RecvTimeoutError};
use volano_program::{BackendError, Fault, Token};

use crate::{ConstraintError, Engine};

/// Something that happened to a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has left the queue. This comes first, and once.
    Started {
        /// Tokens at the start of the prompt that the prefix cache supplies.
        cached_tokens: usize,
    },
    /// The model has read more of the prompt.
    Prefill {
        /// Tokens read, cached ones included. It only rises.
        done: usize,
        /// Tokens in the prompt.
        total: usize,
    },
    /// The next tokens of the prompt, scored. The prompt's first token has no score.
    PromptLogprobs(Vec<Token>),
    /// The next token of the reply. An end token is reported like any other.
    Token(Token),
    /// The reply is over, and nothing follows.
    Finished(Finish),
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// Its last token is an end token.
    EndToken,
    /// It has as many tokens as were asked for.
    MaxTokens,
    /// The context has no room for more.
    ContextFull,
}

/// How a reply ended, and what it took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Finish {
    /// Why it ended.
    pub reason: FinishReason,
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Those of them that the prefix cache supplied.
    pub cached_tokens: usize,
    /// Tokens in the reply, an end token included.
    pub generated_tokens: usize,
    /// How often it gave up its pages to an older request.
    pub preemptions: usize,
    /// From submission until it first had a slot.
    pub queue_time: Duration,
    /// From then until the prompt was read, which yields the reply's first token.
    pub prefill_time: Duration,
    /// From the reply's first token to its last.
    pub decode_time: Duration,
}

/// What speculation has done for a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drafts {
    /// Drafts that the model has checked.
    pub checked: usize,
    /// Those that were right, each of which saved a step.
    pub accepted: usize,
}

/// A request failed after it was accepted.
#[derive(Clone, Debug, thiserror::Error)]
pub enum EngineError {
    /// This request failed, and others go on.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// So did this one's [`crate::Constraint`].
    #[error("the grammar failed: {0}")]
    Constraint(#[from] ConstraintError),
    /// One of this request's images gave no vectors.
    #[error("an image could not be encoded: {0}")]
    Image(String),
    /// Every request fails from now on.
    #[error("the device failed: {0}")]
    Device(Arc<BackendError>),
    /// The engine is gone.
    #[error("the engine stopped before the reply was complete")]
    Stopped,
}

pub(crate) type Item = Result<Event, EngineError>;

/// A request's events, which end with [`Event::Finished`] or an error. Dropping it cancels the
/// request. As an iterator, it blocks.
pub struct Stream {
    /// `None` after the last event.
    events: Option<Receiver<Item>>,
    drafts: Arc<Mutex<Drafts>>,
    /// Keeps the engine's thread running.
    pub(crate) engine: Option<Engine>,
}

impl Stream {
    pub(crate) fn new(events: Receiver<Item>, drafts: Arc<Mutex<Drafts>>) -> Self {
        Self { events: Some(events), drafts, engine: None }
    }

    /// Its drafts so far, which may be ahead of the events that have been read.
    pub fn drafts(&self) -> Drafts {
        *self.drafts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Awaits the next event, on any runtime.
    pub async fn next_async(&mut self) -> Option<Result<Event, EngineError>> {
        let item = self.events.as_ref()?.recv_async().await;
        Some(self.pass(item.ok()))
    }

    /// The next event if one comes within `timeout`. `None` also follows the last event.
    pub fn next_within(&mut self, timeout: Duration) -> Option<Result<Event, EngineError>> {
        match self.events.as_ref()?.recv_timeout(timeout) {
            Err(RecvTimeoutError::Timeout) => None,
            item => Some(self.pass(item.ok())),
        }
    }

    fn pass(&mut self, item: Option<Item>) -> Item {
        let item = item.unwrap_or(Err(EngineError::Stopped));
        if matches!(item, Ok(Event::Finished(_)) | Err(_)) {
            self.events = None;
        }
        item
    }
}

impl Iterator for Stream {
    type Item = Result<Event, EngineError>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = self.events.as_ref()?.recv();
        Some(self.pass(item.ok()))
    }
}
