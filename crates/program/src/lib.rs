//! The contract between Volano's models, engine and back ends.
//!
//! A model family builds a [`Program`] of [`Op`]s over [`Matrix`] weights. A [`Device`] loads it
//! into a [`Backend`], which the engine feeds with [`Step`]s. [`reference`] says what each op means.

mod backend;
mod draft;
mod encoding;
pub mod host;
mod matrix;
mod op;
mod program;
mod random;
pub mod reference;
mod sequence;
mod step;

pub use backend::{Backend, BackendError, Capacity, Device, Footprint, LoadProgress, Timing};
pub use draft::{Drafter, History};
pub use encoding::{BLOCK, Code, Encoding, FloatType, Grouped, Offset, Scale};
pub use matrix::{EncodedRows, Matrix, WeightError, WeightSource};
pub use op::{
    Activation, Attention, DeltaNet, Embed, Experts, FeedForward, Gate, Keys, Linear, Mix, Norm,
    Op, Permute, Project, Rotary, Routing, Select, Term, Value, Weights,
};
pub use program::{Program, ProgramBuilder, ProgramError};
pub use sequence::{Ban, Noise, Sampling, Sequence, SequenceError};
pub use step::{
    Embedding, Fault, Given, Holder, Input, Kind, MAX_DRAFTS, Mask, Outcome, Output, PAGE_TOKENS,
    PageId, Row, SlotId, Step, StepError, Token, TokenId,
};
