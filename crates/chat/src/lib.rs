//! Text and images in, and text out, over Volano's engine.
//!
//! A [`Codec`] holds a model's tokenizer and chat template, and needs no weights. A [`Chat`] joins
//! one to an engine, and answers each [`Request`] with a [`Reply`]: a stream of [`Event`]s.

mod budget;
mod chat;
mod codec;
mod conversation;
mod error;
mod grammar;
mod images;
mod parser;
mod reply;
mod request;
mod schema;
mod shape;
mod syntax;
mod template;
mod tokenizer;

pub use chat::Chat;
pub use codec::Codec;
pub use conversation::{Conversation, Message, Role, Tool, ToolCall, ToolChoice};
pub use error::{ImageError, Refusal, RequestError, TemplateError, TokenizerError};
pub use images::Image;
pub use reply::{Event, Finish, FinishReason, Reply};
pub use request::{Prompt, Request, ResponseFormat, SamplingOptions};
pub use tokenizer::Tokenizer;
