//! Qwen 3: norms on query and key heads, whose width is its own setting.

use serde_json::json;
use volano_checkpoint::Config;

use super::{Family, qwen2};
use crate::{Result, blocks::AttentionOptions, decoder::Decoder};

pub(super) const FAMILY: Family = Family {
    name: "qwen3",
    defaults: || json!({ "max_position_embeddings": 32_768, "sliding_window": 4096, "head_dim": 128 }),
    understands: &[],
    layers,
    tower: None,
};

fn layers(decoder: &mut Decoder<'_>, config: &Config) -> Result<()> {
    let attention = AttentionOptions { head_norms: true, ..decoder.attention_options(config)? };
    qwen2::stack(decoder, config, attention)
}
