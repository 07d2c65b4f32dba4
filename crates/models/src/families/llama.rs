//! Llama 2 and 3, and the many models of their shape, such as SmolLM2.

use volano_checkpoint::{CheckpointError, Config};

use super::Family;
use crate::decoder::{AttentionOptions, Decoder};

pub(super) const FAMILY: Family =
    Family { name: "llama", defaults: &[("max_position_embeddings", 2048)], layers };

fn layers(decoder: &mut Decoder<'_>, config: &Config) -> Result<(), CheckpointError> {
    let bias = config.flag("attention_bias")?;
    let options = AttentionOptions { qkv_bias: bias, output_bias: bias, ..Default::default() };
    for layer in 0..decoder.settings.layers {
        decoder.attention(layer, options)?;
        decoder.gated_mlp(layer, config.flag("mlp_bias")?)?;
    }
    Ok(())
}
