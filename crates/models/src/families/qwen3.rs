//! Qwen 3: norms on query and key heads, whose width is its own setting.

use volano_checkpoint::{CheckpointError, Config};

use super::{Family, qwen2};
use crate::decoder::{AttentionOptions, Decoder};

pub(super) const FAMILY: Family = Family {
    name: "qwen3",
    defaults: &[("max_position_embeddings", 32_768), ("sliding_window", 4096), ("head_dim", 128)],
    layers,
};

fn layers(decoder: &mut Decoder<'_>, config: &Config) -> Result<(), CheckpointError> {
    let bias = config.flag("attention_bias")?;
    let options =
        AttentionOptions { qkv_bias: bias, output_bias: bias, head_norms: true, window: None };
    qwen2::stack(decoder, config, options)
}
