//! Mistral: Llama without biases, and with a sliding window.

use serde_json::json;
use volano_checkpoint::Config;

use super::{Family, llama};
use crate::blocks::{AttentionOptions, MlpOptions};
use crate::{Result, decoder::Decoder};

pub(super) const FAMILY: Family = Family {
    name: "mistral",
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096,
        })
    },
    understands: &[],
    layers,
    tower: None,
};

/// What transformers calls a Mistral that has `layer_types`.
pub(super) const ALTERNATING: Family = Family { name: "ministral", ..FAMILY };

fn layers(decoder: &mut Decoder<'_>, config: &Config) -> Result<()> {
    let usual = decoder.attention_options(config)?;
    let attention = AttentionOptions { qkv_bias: false, output_bias: false, ..usual };
    let windows = decoder.settings.windows(config, |_| true)?;
    llama::stack(decoder, windows, attention, MlpOptions::read(config)?)
}
