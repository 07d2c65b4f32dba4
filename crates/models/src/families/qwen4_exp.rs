//! Qwen's `qwen4_exp`, as in Qwen3.8-Flash-Next: the sparse Qwen 3.5 with several residual streams
//! in place of its norms, attention over the blocks that an indexer picks, and hashed n-grams.

use serde_json::{Value, json};
use volano_checkpoint::Config;

use super::{Family, qwen3_5, qwen3_moe};
use crate::blocks::{AttentionOptions, IndexerOptions};
use crate::{Result, decoder::Decoder};

pub(super) const FAMILY: Family = Family {
    name: "qwen4_exp",
    defaults: || {
        json!({
            "max_position_embeddings": 32_768, "head_dim": 256, "num_key_value_heads": 2,
            "mrope_section": [11, 11, 10], "full_attention_interval": 4, "hc_count": 4,
            "hc_lowrank": 320, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16,
            "linear_key_head_dim": 128, "linear_num_value_heads": 32, "linear_value_head_dim": 128,
            "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512, "norm_topk_prob": true,
            "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8,
            "ngram_vocab_size_base": 20_000_000, "make_ngram_vocab_size_divisible_by": 128,
            "split_ngram_parts": 512,
        })
    },
    understands: &[
        "partial_rotary_factor",
        "mrope_section",
        "num_local_experts",
        "output_gate_type",
    ],
    layers,
    ..qwen3_5::FAMILY
};

fn layers(decoder: &mut Decoder<'_>, config: &Config) -> Result<()> {
    // Transformers saves its own name for what the published config calls full attention.
    let renamed = |kind: String| kind.replace("indexed_attention", "full_attention");
    let kinds = config.get::<Vec<String>>("layer_types")?;
    let kinds = kinds.map(|kinds| kinds.into_iter().map(renamed).collect::<Value>());
    let config = &config.with_changes(&json!({ "layer_types": kinds }));
    let (recurrent, usual) = qwen3_5::mixers(decoder, config)?;
    let indexer = Some(IndexerOptions::read(config)?);
    let attention = AttentionOptions { indexer, ..usual };
    let shared_width = Some(config.size("shared_expert_intermediate_size")?);
    let with_ngrams = layers_with_ngrams(config, recurrent.len())?;
    if !norms_include_one(decoder, config, &recurrent)? {
        decoder.modules.norm_offset = 1.0;
    }

    decoder.embed(1.0);
    let streams = decoder.split_residual(config)?;
    let add_layer = |decoder: &mut Decoder<'_>, layer, recurrent| {
        let connection = |block| format!("layers.{layer}.{block}_hyper_connection");
        decoder.connect(streams, &connection("attn"), |decoder, branch| match recurrent {
            true => decoder.delta_net(layer, branch, config),
            false => decoder.attention(layer, branch, &attention).map(drop),
        })?;
        decoder.connect(streams, &connection("mlp"), |decoder, branch| {
            qwen3_moe::experts(decoder, config, layer, branch, shared_width)
        })
    };
    for (layer, recurrent) in recurrent.into_iter().enumerate() {
        if let Ok(ordinal) = with_ngrams.binary_search(&(layer + 1)) {
            decoder.ngrams(layer, ordinal, config)?;
        }
        add_layer(decoder, layer, recurrent)?;
    }
    decoder.draft_head(|head| add_layer(head, 0, false));
    Ok(())
}

/// Ascending, and counted from one.
fn layers_with_ngrams(config: &Config, layers: usize) -> Result<Vec<usize>> {
    let mut listed: Vec<usize> = config.get("ple_layer_ids")?.unwrap_or_default();
    if listed.iter().any(|layer| !(1..=layers).contains(layer)) {
        let expected = format!("a list of layers from 1 to {layers}");
        return Err(config.invalid("ple_layer_ids", expected).into());
    }
    listed.sort_unstable();
    listed.dedup();
    Ok(listed)
}

/// Some of the MLX conversions add the one and some do not, and only their values tell. The norms
/// before attention and DeltaNet average at most 0.25 without it.
fn norms_include_one(decoder: &Decoder<'_>, config: &Config, recurrent: &[bool]) -> Result<bool> {
    if !qwen3_5::is_mlx(decoder, recurrent) {
        return Ok(config.flag("norms_include_one")?);
    }
    let mut sum = 0.0;
    for layer in 0..recurrent.len() {
        let name = format!("layers.{layer}.attn_hyper_connection.hc_norm.weight");
        let weights = decoder.modules.peek(&name)?;
        sum += weights.iter().sum::<f32>() / weights.len() as f32;
    }
    Ok(sum / recurrent.len() as f32 > 0.6)
}
