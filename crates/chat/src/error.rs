//! Why a tokenizer cannot be loaded, or a request is refused.

use crate::Request;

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
            Self::Engine(Engine::QueueFull { .. }) => Refusal::QueueFull,
            Self::Engine(Engine::Draining) => Refusal::EngineFailure,
            _ => Refusal::BadRequest,
        }
    }
}
