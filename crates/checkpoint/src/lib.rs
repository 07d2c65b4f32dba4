//! Reads model files for Volano.
//!
//! `Checkpoint::open(model: &str, progress: impl Fn(Download) + Send + Sync + 'static)` opens a
//! model, and `Checkpoint::text(&self) -> Result<Text, CheckpointError>` reads its [`Text`].
//! `Download` has `file: String`, `done: u64` and `total: u64`.

mod text;

pub use text::{GgufVocabulary, Text, TokenType, TokenizerData};
