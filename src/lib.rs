//! Volano runs open-weight language models on the CPU or a GPU.
//!
//! Load a [`Model`], submit a [`Request`], and read the [`Reply`] whole or as it streams:
//!
//! ```no_run
//! use volano::{Message, Model, Request};
//!
//! let model = Model::builder("HuggingFaceTB/SmolLM2-135M-Instruct").load()?;
//! let request = Request::chat([Message::user("What is the capital of France?")]);
//! let (text, finish) = model.submit(&request)?.wait()?;
//! println!("{text} ({} tokens)", finish.generated_tokens);
//! # Ok::<(), volano::Error>(())
//! ```
//!
//! Requests that are in flight together are batched, and that never changes their answers.

pub mod bench;
mod builder;
mod device;
mod error;
mod model;
mod speculation;
mod vision;

pub use builder::{Builder, Progress};
pub use device::DeviceChoice;
pub use error::Error;
pub use model::{Model, Opened};
pub use speculation::Speculation;
pub use volano_chat::{
    Codec, Conversation, Event, Finish, FinishReason, Image, ImageError, Message, Prompt, Refusal,
    Reply, Request, RequestError, ResponseFormat, Role, SamplingOptions, Tokenizer, Tool, ToolCall,
    ToolChoice,
};
pub use volano_checkpoint::{
    Checkpoint, CheckpointError, Download, FileFormat, Opening, Pick, RandomFormat,
};
pub use volano_engine::{Drafts, EngineError, Plan, PlanError, Statistics};
pub use volano_program::{LoadProgress, Picture, Program, Token, TokenId, Traffic};
pub use volano_server as server;

/// Compiles the manual's examples with the other doctests.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;
