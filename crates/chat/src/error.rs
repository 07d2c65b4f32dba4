//! Why a tokenizer cannot be loaded, or a request is refused.

use std::{io, sync::Arc};

use crate::{Image, Request};

/// A model's tokenizer cannot be used.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum TokenizerError {
    #[error("tokenizer.json is not valid JSON ({0}); download it again")]
    Json(#[from] serde_json::Error),
    #[error("{file} is not usable: {cause}")]
    Invalid { file: &'static str, cause: tokenizers::Error },
    #[error("tokenizer.ggml.model is {0:?}, but only gpt2, llama and gemma4 are supported")]
    UnknownModel(String),
    #[error("tokenizer.ggml.pre is {0:?}, which is not supported; use the model's safetensors")]
    UnknownPreTokenizer(String),
    #[error("the text cannot be tokenized: {0}")]
    Encode(tokenizers::Error),
}

/// Messages cannot be turned into a prompt.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum TemplateError {
    #[error("the model has no chat template; give it raw text instead (`--raw`)")]
    Missing,
    #[error("the model's chat template is broken ({0}); raw text (`--raw`) does not need it")]
    Syntax(String),
    #[error("the model's chat template failed on these messages: {0}")]
    Render(String),
    #[error("the model's chat template runs for too long; raw text (`--raw`) does not need it")]
    OutOfFuel,
    #[error("there are no messages to answer")]
    NoMessages,
    #[error("only a last message that is the assistant's, and has no tool calls, can be continued")]
    NothingToContinue,
    #[error("the template variable `messages` comes from the conversation, and cannot be set")]
    MessagesVariable,
}

/// An image cannot be shown to the model.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImageError {
    /// The model has no vision tower.
    #[error("this model reads only text")]
    TextOnly,
    /// It has one that is not loaded, or cannot be used.
    #[error("this model cannot be shown images: {0}")]
    Unavailable(String),
    /// The file could not be read.
    #[error("it cannot be read: {0}")]
    Unreadable(Arc<io::Error>),
    /// It is of another format, or no image at all.
    #[error("it is not a PNG, JPEG, WebP or GIF file; convert it to one")]
    UnknownFormat,
    /// It does not decode.
    #[error("it is damaged ({0})")]
    Damaged(String),
    /// It is past [`Image::MAX_BYTES`].
    #[error("it is larger than the limit of {} MiB", Image::MAX_BYTES >> 20)]
    TooManyBytes,
    /// It is past [`Image::MAX_PIXELS`] or [`Image::MAX_SIDE`].
    #[error(
        "it has {width} by {height} pixels, but the limits are {} in all and {} a side; scale it down",
        Image::MAX_PIXELS,
        Image::MAX_SIDE
    )]
    #[expect(missing_docs, reason = "the message says it")]
    TooManyPixels { width: u32, height: u32 },
    /// It comes after [`Image::MAX_COUNT`] others.
    #[error("a conversation may have at most {} images; start a new one", Image::MAX_COUNT)]
    TooMany,
}

impl From<io::Error> for ImageError {
    fn from(error: io::Error) -> Self {
        Self::Unreadable(Arc::new(error))
    }
}

/// A request was refused before any work was done on it.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum RequestError {
    #[error(transparent)]
    Template(#[from] TemplateError),
    #[error(transparent)]
    Tokenizer(#[from] TokenizerError),
    #[error(transparent)]
    Engine(#[from] volano_engine::RequestError),
    #[error("the prompt has at least {tokens} tokens, but the context holds {context}")]
    Flood { tokens: usize, context: usize },
    #[error("image {} cannot be used: {cause}", index + 1)]
    Image { index: usize, cause: ImageError },
    #[error("too many images are waiting for the model; try again shortly")]
    ImageBacklog,
    #[error("{0} stop strings were given, but the limit is {limit}", limit = Request::MAX_STOPS)]
    TooManyStops(usize),
    #[error("a stop string has {0} bytes, but must have 1 to {limit}", limit = Request::MAX_STOP_BYTES)]
    StopLength(usize),
    #[error("tool_choice names {0:?}, which is not among the tools")]
    UnknownTool(String),
    #[error("tool_choice requires a call, but there are no tools")]
    NoTools,
    #[error("{0:?} cannot name a tool; use letters, digits, underscores and hyphens")]
    ToolName(String),
    #[error("the parameters of the tool {0:?} must be a JSON Schema object")]
    ToolSchema(String),
    #[error("a reply that continues a message cannot have a format or a required call")]
    ContinuedFormat,
    #[error("{field} cannot be enforced: {cause}")]
    Grammar { field: String, cause: String },
}

/// What a caller can do about a [`RequestError`]. A failure after a request was accepted is an
/// [`volano_engine::EngineError`] instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Mend the request.
    BadRequest,
    /// Shorten the prompt.
    ContextOverflow {
        /// Tokens in the prompt. Counting may stop once they are twice the context.
        tokens: usize,
        /// Tokens that the context holds.
        context: usize,
    },
    /// Try again later.
    QueueFull,
    /// Nothing: the engine takes no more requests.
    EngineFailure,
}

impl RequestError {
    /// Which kind of refusal this is.
    pub fn refusal(&self) -> Refusal {
        use volano_engine::RequestError as Engine;
        match *self {
            Self::Engine(Engine::PromptTooLong { tokens, context })
            | Self::Flood { tokens, context } => Refusal::ContextOverflow { tokens, context },
            Self::Engine(Engine::QueueFull { .. }) | Self::ImageBacklog => Refusal::QueueFull,
            Self::Engine(Engine::Draining) => Refusal::EngineFailure,
            _ => Refusal::BadRequest,
        }
    }
}
