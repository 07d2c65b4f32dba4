//! Qwen 2 and 2.5: biases on queries, keys and values.

use volano_checkpoint::{CheckpointError, Config};

use super::Family;
use crate::decoder::{AttentionOptions, Decoder};

pub(super) const FAMILY: Family = Family {
    name: "qwen2",
    defaults: &[("max_position_embeddings", 32_768), ("sliding_window", 4096)],
    layers,
};

fn layers(decoder: &mut Decoder<'_>, config: &Config) -> Result<(), CheckpointError> {
    stack(decoder, config, AttentionOptions { qkv_bias: true, ..Default::default() })
}

/// Qwen's layers, of which the later ones slide, and only if a switch says so.
pub(super) fn stack(
    decoder: &mut Decoder<'_>,
    config: &Config,
    options: AttentionOptions,
) -> Result<(), CheckpointError> {
    let slides = config.flag("use_sliding_window")?;
    let first = if slides { config.get("max_window_layers")?.unwrap_or(28) } else { usize::MAX };
    for (layer, window) in decoder.settings.windows(config, first)?.into_iter().enumerate() {
        if window.is_some() && !slides {
            return Err(config.invalid("use_sliding_window", "true if `layer_types` has a window"));
        }
        decoder.attention(layer, AttentionOptions { window, ..options })?;
        decoder.gated_mlp(layer, false)?;
    }
    Ok(())
}
