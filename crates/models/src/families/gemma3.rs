//! Gemma 3: a norm after each block as well as before, and mostly sliding layers, which have a
//! rotation of their own.

use serde_json::json;
use volano_checkpoint::{Config, Positive};
use volano_program::{Activation, Value};

use super::Family;
use crate::blocks::{AttentionOptions, MlpOptions};
use crate::decoder::{Branch, Decoder};
use crate::{Result, rotary::LAYER_TYPES, towers};

pub(super) const FAMILY: Family = Family {
    name: "gemma3",
    defaults: || {
        json!({
            "vocab_size": 262_208, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
            "rope_theta": 1_000_000,
        })
    },
    understands: &["hidden_act", "final_logit_softcapping"],
    layers,
    tower: Some(towers::gemma3::tower),
};

fn layers(decoder: &mut Decoder<'_>, config: &Config) -> Result<()> {
    if !config.flag("norms_include_one")? {
        decoder.modules.norm_offset = 1.0;
    }
    let Positive::<f64>(scalar) = config.require("query_pre_attn_scalar")?;
    let (scale, both_ways) = (scalar.powf(-0.5) as f32, decoder.vision().is_some());
    let period = config.size("sliding_window_pattern")?;
    let windows = decoder.settings.windows(config, |layer| !(layer + 1).is_multiple_of(period))?;

    decoder.embed((decoder.settings.width as f32).sqrt());
    for (layer, window) in windows.into_iter().enumerate() {
        let usual = attention_options(decoder, config, window)?;
        attention(decoder, layer, &AttentionOptions { scale, both_ways, ..usual })?;
        let result = mlp(decoder, layer, mlp_options(config)?)?;
        add_normed(decoder, layer, result, "post_feedforward_layernorm", 1.0)?;
    }
    Ok(())
}

/// Those of a layer with this window.
pub(super) fn attention_options(
    decoder: &mut Decoder<'_>,
    config: &Config,
    window: Option<usize>,
) -> Result<AttentionOptions> {
    let [full, sliding] = LAYER_TYPES;
    let rotations = config.section("rope_parameters")?;
    if rotations.keys().any(|key| !LAYER_TYPES.contains(&key)) {
        let expected = "an object with one entry for each kind of layer";
        return Err(config.invalid("rope_parameters", expected).into());
    }
    // The older spelling scales only the full layers, and gives the others their own base.
    let (kind, base, scaling) = match window {
        None => (full, "rope_theta", config.raw("rope_scaling")),
        Some(_) => (sliding, "rope_local_base_freq", None),
    };
    let own = rotations.section(kind)?;
    let config = config.with_changes(&json!({
        "rope_parameters": rotations.raw(kind),
        "rope_theta": own.raw("rope_theta").or(config.raw(base)),
        "rope_scaling": scaling,
    }));
    Ok(AttentionOptions { head_norms: true, window, ..decoder.attention_options(&config)? })
}

pub(super) fn mlp_options(config: &Config) -> Result<MlpOptions> {
    for key in ["hidden_activation", "hidden_act"] {
        config.refuse_unless(key, &json!("gelu_pytorch_tanh"))?;
    }
    Ok(MlpOptions { activation: Activation::Gelu, ..MlpOptions::read(config)? })
}

/// Attention between its two norms. Returns the index of the op that attends.
pub(super) fn attention(
    decoder: &mut Decoder<'_>,
    layer: usize,
    options: &AttentionOptions,
) -> Result<usize> {
    let output = decoder.graph.value("result", decoder.settings.width);
    let branch = Branch { output, ..decoder.branch(layer, "input_layernorm")? };
    let index = decoder.attention(layer, branch, options)?;
    add_normed(decoder, layer, output, "post_attention_layernorm", 1.0)?;
    Ok(index)
}

/// Returns the MLP's result, which is yet to be added.
pub(super) fn mlp(decoder: &mut Decoder<'_>, layer: usize, options: MlpOptions) -> Result<Value> {
    let output = decoder.graph.value("result", decoder.settings.width);
    let branch = Branch { output, ..decoder.branch(layer, "pre_feedforward_layernorm")? };
    decoder.mlp(layer, branch, options)?;
    Ok(output)
}

/// `residual = scale * (residual + norm(result))`.
pub(super) fn add_normed(
    decoder: &mut Decoder<'_>,
    layer: usize,
    result: Value,
    norm: &str,
    scale: f32,
) -> Result<()> {
    let terms = [(decoder.residual, None), (result, Some(decoder.norm(layer, norm)?))];
    decoder.graph.mix(terms, scale, decoder.residual);
    Ok(())
}
