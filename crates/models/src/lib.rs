//! Volano's model families: each turns a config and named weights into a [`Program`].

mod blocks;
mod decoder;
mod families;
mod graph;
mod linear;
mod modules;
mod rotary;
mod settings;
mod towers;

use std::{path::PathBuf, sync::Arc};

use volano_checkpoint::{Checkpoint, CheckpointError, Config, ImageFormat};
use volano_program::{Program, ProgramError, Tower};

use families::Family;

/// A model that is ready for a device to load.
#[derive(Clone, Debug)]
pub struct Model {
    /// Its forward pass.
    pub program: Program,
    /// The program of a [`volano_program::Drafter::Head`], if the checkpoint has one, or why that
    /// cannot be used.
    pub draft_head: Option<Result<Program, Arc<ModelError>>>,
    /// How it sees images, if its family does, or why this checkpoint cannot.
    pub vision: Option<Result<Vision, Arc<ModelError>>>,
    /// Its `model_type` in transformers.
    pub family: &'static str,
    /// The longest sequence that it was trained for.
    pub context: usize,
    /// The weights of its text model, with tied ones counted once.
    pub parameters: usize,
}

/// What a model needs to see images.
#[derive(Clone, Debug)]
pub struct Vision {
    /// Its vectors are as wide as [`Program::embedding_width`].
    pub tower: Tower,
    /// How images are prepared for it.
    pub format: ImageFormat,
}

/// A checkpoint is not a model that Volano can run.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum ModelError {
    #[error(
        "{path} has the tensor {tensor}, which its config leaves no place for; check the config"
    )]
    UnusedTensor { path: PathBuf, tensor: String },
    #[error("the experts beside {0} differ in type; use a copy in which a layer's are all alike")]
    MixedExperts(String),
    #[error("the shards of {0} differ in type; use a copy in which they are all alike")]
    MixedShards(String),
    #[error("{0} lies above the maximum beside it; download the model again")]
    EmptyRange(String),
    #[error(
        "{0} has its columns in an order that Volano cannot apply there; use a copy that was \
         quantized without act-order"
    )]
    ColumnOrder(String),
    #[error("{0} is quantized along its outputs; use a GGUF, MXFP4 or unquantized copy")]
    Transposed(String),
    #[error("{0} is quantized in blocks that span its two inputs; use a copy with smaller blocks")]
    Inseparable(String),
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    #[error(transparent)]
    Program(#[from] ProgramError),
}

type Result<T, E = ModelError> = std::result::Result<T, E>;

/// Refuses what a config shows without the weights: a family, a rotary type or other arithmetic
/// that Volano does not run.
pub fn check_config(config: &Config) -> Result<(), CheckpointError> {
    checked(config).map(drop)
}

/// The family, and the config of its text model.
fn checked(config: &Config) -> Result<(Family, Config), CheckpointError> {
    let family = Family::of(config)?;
    let config = config.text_model()?.with_defaults(&(family.defaults)());
    settings::refuse_other_maths(&config, family.understands)?;
    rotary::refuse_unknown_types(&config)?;
    Ok((family, config))
}

/// Checks the config and every tensor's shape and type. It reads norms and biases, and leaves the
/// matrices for the device to read.
pub fn build(checkpoint: &Checkpoint) -> Result<Model, ModelError> {
    let (family, config) = checked(checkpoint.config())?;
    let mut decoder = decoder::Decoder::start(checkpoint, &config, family)?;
    (family.layers)(&mut decoder, &config)?;
    decoder.finish(&config)
}
