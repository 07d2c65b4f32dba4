//! Qwen 3.5 to 3.8, and Qwen3-Next before them: Gated DeltaNet, with gated attention in every few
//! layers. The sparse ones have a shared expert beside the routed ones.

use serde_json::json;
use volano_checkpoint::Config;

use super::{Family, qwen3_moe};
use crate::blocks::{AttentionOptions, MlpOptions};
use crate::{Result, decoder::Decoder};

pub(super) const FAMILY: Family = Family {
    name: "qwen3_5",
    defaults: || {
        json!({
            "max_position_embeddings": 32_768, "head_dim": 256, "partial_rotary_factor": 0.25,
            "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "norm_topk_prob": true,
            "linear_num_key_heads": 16, "linear_key_head_dim": 128,
            "linear_num_value_heads": 32, "linear_value_head_dim": 128,
        })
    },
    understands: &["partial_rotary_factor", "mrope_section"],
    layers: |decoder, config| stack(decoder, config, None),
};

pub(super) const SPARSE: Family = Family {
    name: "qwen3_5_moe",
    understands: &["partial_rotary_factor", "mrope_section", "num_local_experts"],
    layers: |decoder, config| {
        stack(decoder, config, Some(config.size("shared_expert_intermediate_size")?))
    },
    ..FAMILY
};

/// It differs only in how it stores DeltaNet's projections.
pub(super) const NEXT: Family = Family { name: "qwen3_next", ..SPARSE };

/// `shared_width` is that of the shared expert, in a model that has experts.
fn stack(decoder: &mut Decoder<'_>, config: &Config, shared_width: Option<usize>) -> Result<()> {
    config.refuse_unless("attn_output_gate", &json!(true))?;
    let interval = config.size("full_attention_interval")?;
    let usual = |layer: usize| !(layer + 1).is_multiple_of(interval);
    let recurrent = decoder.settings.layers_of_kind(config, "linear_attention", usual)?;
    let attention =
        AttentionOptions { head_norms: true, gated: true, ..decoder.attention_options(config)? };

    // MLX adds the one to the norms' weights when it moves the axes of the convolutions.
    let first = recurrent.iter().position(|&recurrent| recurrent).unwrap_or(0);
    let convolution = decoder.modules.shape(&format!("layers.{first}.linear_attn.conv1d.weight"));
    if !config.flag("norms_include_one")? && !matches!(convolution, Some([_, _, 1])) {
        decoder.modules.norm_offset = 1.0;
    }

    let add_layer = |decoder: &mut Decoder<'_>, layer, recurrent| {
        let branch = decoder.branch(layer, "input_layernorm")?;
        if recurrent {
            decoder.delta_net(layer, branch, config)?;
        } else {
            decoder.attention(layer, branch, &attention)?;
        }
        if shared_width.is_some() {
            qwen3_moe::feed_forward(decoder, config, layer, shared_width)
        } else {
            let branch = decoder.branch(layer, "post_attention_layernorm")?;
            decoder.mlp(layer, branch, MlpOptions::read(config)?)
        }
    };
    decoder.embed(1.0);
    for (layer, recurrent) in recurrent.into_iter().enumerate() {
        add_layer(decoder, layer, recurrent)?;
    }
    decoder.draft_head(|head| add_layer(head, 0, false));
    Ok(())
}
