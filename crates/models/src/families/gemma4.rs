//! Gemma 4: Gemma 3 with wider heads in its full layers. Small models give each layer an embedding
//! of its own and let late layers read earlier caches. A sparse one runs experts beside each MLP.

use std::{collections::HashMap, f32::consts::FRAC_1_SQRT_2};

use serde_json::json;
use volano_checkpoint::Config;
use volano_program::{Activation, Embed, Gate, Keys, Norm, Op, Value};

use super::{Family, gemma3};
use crate::blocks::{AttentionOptions, ExpertOptions, MlpOptions};
use crate::decoder::{Branch, Decoder};
use crate::{Result, graph::Input, towers};

pub(super) const FAMILY: Family = Family {
    name: "gemma4",
    defaults: || {
        json!({
            "vocab_size": 262_144, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
            "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 512,
            "head_dim": 256, "global_head_dim": 512,
            "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
            "rope_parameters": {
                "full_attention": {
                    "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6,
                },
            },
        })
    },
    understands: &[
        "hidden_act",
        "final_logit_softcapping",
        "num_local_experts",
        "per_layer_config",
        "use_bidirectional_attention",
    ],
    layers,
    tower: Some(towers::gemma4::tower),
};

fn layers(decoder: &mut Decoder<'_>, config: &Config) -> Result<()> {
    // Text is causal unless this is "all".
    let key = "use_bidirectional_attention";
    config.refuse_unless(key, &json!("vision"))?;
    let images_go_both_ways = config.raw(key).is_some() && decoder.vision().is_some();
    let mut windows = decoder.settings.windows(config, |layer| (layer + 1) % 6 != 0)?;
    // As in transformers, the last layer sees everything whatever the config says.
    windows[decoder.settings.layers - 1] = None;
    let sharing = config.get("num_kv_shared_layers")?.unwrap_or(0);
    let first_sharing = windows.len().saturating_sub(sharing);

    decoder.embed((decoder.settings.width as f32).sqrt());
    let inputs = LayerInputs::embed(decoder, config)?;
    // By window, the latest attention with a cache of its own.
    let mut caches = HashMap::new();
    for (layer, window) in windows.into_iter().enumerate() {
        let (config, shares) = (&layer_config(config, layer, window)?, layer >= first_sharing);
        let keys = if shares {
            let expected = "few enough to leave an earlier layer of each kind";
            let owner = caches.get(&window).copied();
            Keys::SharedWith(owner.ok_or_else(|| config.invalid("num_kv_shared_layers", expected))?)
        } else if window.is_none() && config.flag("attention_k_eq_v")? {
            Keys::AlsoValues
        } else {
            Keys::Own
        };
        let usual = gemma3::attention_options(decoder, config, window)?;
        let both_ways = images_go_both_ways && window.is_some();
        let options = AttentionOptions { keys, both_ways, scale: 1.0, value_norm: true, ..usual };
        let index = gemma3::attention(decoder, layer, &options)?;
        caches.extend((!shares).then_some((window, index)));

        let mut mlp = gemma3::mlp_options(config)?;
        if shares && config.flag("use_double_wide_mlp")? {
            mlp.inner_width *= 2;
        }
        let mut result = gemma3::mlp(decoder, layer, mlp)?;
        if config.flag("enable_moe_block")? {
            add_experts(decoder, config, layer, result)?;
        }
        let mut norm = "post_feedforward_layernorm";
        if let Some(inputs) = &inputs {
            gemma3::add_normed(decoder, layer, result, norm, 1.0)?;
            (result, norm) = (inputs.block(decoder, layer)?, "post_per_layer_input_norm");
        }
        let scale = decoder.modules.factor(&format!("layers.{layer}.layer_scalar"))?;
        gemma3::add_normed(decoder, layer, result, norm, scale)?;
    }
    Ok(())
}

/// The config with a layer's own sizes. The older spelling gives those of all full layers.
fn layer_config(config: &Config, layer: usize, window: Option<usize>) -> Result<Config> {
    if config.raw("per_layer_config").is_some() {
        let all = config.section("per_layer_config")?;
        // Keys may be padded with zeros.
        let Some(key) = all.keys().find(|key| key.parse() == Ok(layer)) else {
            return Ok(config.clone());
        };
        let own = all.section(key)?;
        let sizes = ["head_dim", "num_key_value_heads", "intermediate_size"];
        if let Some(other) = own.keys().find(|key| !sizes.contains(key)) {
            return Err(own.unsupported(other, "only sizes may differ between layers").into());
        }
        return Ok(config.with_changes(&own.keys().map(|key| (key, json!(own.raw(key)))).collect()));
    }
    if window.is_some() {
        return Ok(config.clone());
    }
    let mut sizes = json!({ "head_dim": config.size("global_head_dim")? });
    if config.flag("attention_k_eq_v")?
        && let Some(heads) = config.positive::<usize>("num_global_key_value_heads")?
    {
        sizes["num_key_value_heads"] = heads.into();
    }
    Ok(config.with_changes(&sizes))
}

/// Joins the `result` of a layer's MLP with that of its experts.
fn add_experts(
    decoder: &mut Decoder<'_>,
    config: &Config,
    layer: usize,
    result: Value,
) -> Result<()> {
    let (parent, width) = (format!("layers.{layer}"), decoder.settings.width);
    let inner_width = config.size("moe_intermediate_size")?;
    let routed = MlpOptions { inner_width, activation: Activation::Gelu, bias: false };
    let mut options = ExpertOptions::read(config, "top_k_experts", routed)?;

    let (modules, experts) = (&mut decoder.modules, options.routing.experts);
    let name = |part| format!("{parent}.router.{part}");
    options.routing.scales = Some(modules.values(&name("per_expert_scale"), &[experts])?);
    let scales = modules.values(&name("scale"), &[width])?;
    let weight = scales.iter().map(|scale| scale / (width as f32).sqrt()).collect();
    let input =
        Input { value: decoder.residual, norm: Some(Norm { weight, epsilon: modules.epsilon }) };
    let router = modules.linear(&name("proj"), &[experts, width], false)?;
    let scores = decoder.graph.project(input, vec![router], "scores")?;

    let output = decoder.graph.value("experts' result", width);
    let branch = Branch { output, ..decoder.branch(layer, "pre_feedforward_layernorm_2")? };
    decoder.experts(&parent, scores, branch, &options)?;
    let dense = (result, Some(decoder.norm(layer, "post_feedforward_layernorm_1")?));
    let sparse = (output, Some(decoder.norm(layer, "post_feedforward_layernorm_2")?));
    decoder.graph.mix([dense, sparse], 1.0, result);
    Ok(())
}

/// For each token, a short vector for each layer.
struct LayerInputs {
    all: Value,
    width: usize,
}

impl LayerInputs {
    /// Mixes a second table's rows with a projection of the first's, if the model has one.
    fn embed(decoder: &mut Decoder<'_>, config: &Config) -> Result<Option<Self>> {
        let key = "hidden_size_per_layer_input";
        if config.get(key)?.unwrap_or(0_usize) == 0 {
            return Ok(None);
        }
        let (width, modules) = (config.size(key)?, &mut decoder.modules);
        let (total, hidden) = (decoder.settings.layers * width, decoder.settings.width);
        let shape = [config.size("vocab_size_per_layer_input")?, total];
        let table = modules.linear("embed_tokens_per_layer", &shape, false)?.in_order()?.matrix;
        let projection = modules.linear("per_layer_model_projection", &[total, hidden], false)?;
        // This does what dividing the norm's input by the root of `hidden` would.
        let mut norm = modules.norm("per_layer_projection_norm", width)?;
        norm.epsilon *= hidden as f32;

        let all = decoder.graph.value("layer inputs", total);
        decoder.graph.push(Op::Embed(Embed { table, scale: (width as f32).sqrt(), output: all }));
        let projected = decoder.graph.project(decoder.residual, vec![projection], "projected")?;
        decoder.graph.mix([(all, None), (projected, Some(norm))], FRAC_1_SQRT_2, all);
        Ok(Some(Self { all, width }))
    }

    /// Gates a layer's input by the residual stream, and returns its projection.
    fn block(&self, decoder: &mut Decoder<'_>, layer: usize) -> Result<Value> {
        let hidden = decoder.settings.width;
        let mut linear = |part, shape: [usize; 2]| {
            decoder.modules.linear(&format!("layers.{layer}.per_layer_{part}"), &shape, false)
        };
        let gate = linear("input_gate", [self.width, hidden])?;
        let projection = linear("projection", [hidden, self.width])?;
        let gate = decoder.graph.project(decoder.residual, vec![gate], "projected")?;
        let (output, result) =
            (decoder.graph.value("gated", self.width), decoder.graph.value("result", hidden));
        let (up, up_start, activation) = (self.all, layer * self.width, Activation::Gelu);
        decoder.graph.push(Op::Gate(Gate { gate, up, up_start, activation, output }));
        decoder.write(output, projection, result)?;
        Ok(result)
    }
}
