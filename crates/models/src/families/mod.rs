//! One file a family.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;

use volano_checkpoint::{CheckpointError, Config};

use crate::decoder::Decoder;

#[derive(Clone, Copy)]
pub(crate) struct Family {
    /// Its `model_type`.
    pub name: &'static str,
    /// What transformers assumes of settings that a config leaves out.
    pub defaults: &'static [(&'static str, usize)],
    /// Appends all that comes between the embedding and the head.
    pub layers: fn(&mut Decoder<'_>, &Config) -> Result<(), CheckpointError>,
}

pub(crate) const FAMILIES: [Family; 5] =
    [llama::FAMILY, mistral::FAMILY, mistral::ALTERNATING, qwen2::FAMILY, qwen3::FAMILY];
