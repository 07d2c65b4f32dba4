//! Tests of the chat crate, on tiny vocabularies and a model that follows a script.

mod fixture;
mod prompts;
mod replies;
mod smollm;
mod templates;
mod tokenizers;
