//! Mistral: Llama without biases, and with a sliding window.

use volano_checkpoint::{CheckpointError, Config};

use super::Family;
use crate::decoder::{AttentionOptions, Decoder};

pub(super) const FAMILY: Family = Family {
    name: "mistral",
    defaults: &[
        ("max_position_embeddings", 131_072),
        ("num_key_value_heads", 8),
        ("sliding_window", 4096),
    ],
    layers,
};

/// What transformers calls a Mistral that has `layer_types`.
pub(super) const ALTERNATING: Family = Family { name: "ministral", ..FAMILY };

fn layers(decoder: &mut Decoder<'_>, config: &Config) -> Result<(), CheckpointError> {
    for (layer, window) in decoder.settings.windows(config, 0)?.into_iter().enumerate() {
        decoder.attention(layer, AttentionOptions { window, ..Default::default() })?;
        decoder.gated_mlp(layer, false)?;
    }
    Ok(())
}
