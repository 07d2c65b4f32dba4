//! The tests that every Volano back end must pass.

mod decoder;
mod seeded;

pub use decoder::Decoder;
