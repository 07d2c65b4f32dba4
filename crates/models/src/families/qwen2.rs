//! Qwen 2 and 2.5: biases on queries, keys and values.

use serde_json::json;
use volano_checkpoint::Config;

use super::{Family, llama};
use crate::blocks::{AttentionOptions, MlpOptions};
use crate::{Result, decoder::Decoder};

pub(super) const FAMILY: Family = Family {
    name: "qwen2",
    defaults: || json!({ "max_position_embeddings": 32_768, "sliding_window": 4096 }),
    understands: &[],
    layers,
    tower: None,
};

fn layers(decoder: &mut Decoder<'_>, config: &Config) -> Result<()> {
    let usual = decoder.attention_options(config)?;
    stack(decoder, config, AttentionOptions { qkv_bias: true, output_bias: false, ..usual })
}

/// Qwen's layers, of which the later ones slide, and only if a switch says so.
pub(super) fn stack(
    decoder: &mut Decoder<'_>,
    config: &Config,
    attention: AttentionOptions,
) -> Result<()> {
    let slides = config.flag("use_sliding_window")?;
    let first = if slides { config.get("max_window_layers")?.unwrap_or(28) } else { usize::MAX };
    let windows = decoder.settings.windows(config, |layer| layer >= first)?;
    if !slides && windows.iter().any(Option::is_some) {
        let expected = "true if `layer_types` has a window";
        return Err(config.invalid("use_sliding_window", expected).into());
    }
    llama::stack(decoder, windows, attention, MlpOptions::read(config)?)
}
