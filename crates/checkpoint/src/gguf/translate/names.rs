//! The names of tensors.

/// A GGUF name and that of transformers. One without `.weight` or `.bias` stands for both.
pub(super) type Table = &'static [(&'static str, &'static str)];

const MODEL: Table = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ("output_hc_norm", "model.hyper_connection_mixer.hc_norm"),
    ("output_hc_down", "model.hyper_connection_mixer.input_mix_weight_down"),
    ("output_hc_up", "model.hyper_connection_mixer.input_mix_weight_up"),
];

const LAYER: Table = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_gate_up_exps", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

/// Three of these have no counterpart: `A` is `-exp(A_log)`, and `in_proj_qkv_z` and `in_proj_b_a`
/// each hold two projections, one after the other.
const DELTA_NET: Table = &[
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("attn_qkv_gate", "linear_attn.in_proj_qkv_z"),
    ("ssm_in", "linear_attn.in_proj_qkvz"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta_alpha", "linear_attn.in_proj_b_a"),
    ("ssm_ba", "linear_attn.in_proj_ba"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_a", "linear_attn.A"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
];

/// `down_inject` holds two projections, and the indexer's two are one in transformers.
const QWEN4: Table = &[
    ("hc_attn_norm", "attn_hyper_connection.hc_norm"),
    ("hc_attn_down", "attn_hyper_connection.input_mix_weight_down"),
    ("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
    ("hc_attn_inject", "attn_hyper_connection.block_inject_weight"),
    ("hc_attn_down_inject", "attn_hyper_connection.down_inject"),
    ("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
    ("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
    ("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
    ("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
    ("hc_ffn_down_inject", "mlp_hyper_connection.down_inject"),
    ("indexer.q_proj", "self_attn.indexer.q_proj"),
    ("indexer.k_proj", "self_attn.indexer.k_proj"),
    ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    ("ple_key", "ple.key_proj"),
    ("ple_value", "ple.value_proj"),
    ("ple_norm_key", "ple.norm_key"),
    ("ple_norm_query", "ple.norm_query"),
    ("ple_norm_conv", "ple.norm_conv"),
    ("ple_conv1d", "ple.conv1d"),
];

const GEMMA: Table = &[
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_gate_inp", "router.proj"),
    ("ffn_gate_exps", "experts.gate_proj"),
    ("ffn_up_exps", "experts.up_proj"),
    ("ffn_gate_up_exps", "experts.gate_up_proj"),
    ("ffn_down_exps", "experts.down_proj"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("layer_output_scale.weight", "layer_scalar"),
];

/// What a head that predicts further tokens has around its layer.
const DRAFT_HEAD: Table = &[
    ("nextn.eh_proj", "fc"),
    ("nextn.enorm", "pre_fc_norm_embedding"),
    ("nextn.hnorm", "pre_fc_norm_hidden"),
    ("nextn.shared_head_norm", "norm"),
    ("nextn.hc_head_norm", "hyper_connection_mixer.hc_norm"),
    ("nextn.hc_head_down", "hyper_connection_mixer.input_mix_weight_down"),
    ("nextn.hc_head_up", "hyper_connection_mixer.input_mix_weight_up"),
];

/// The new name of a tensor within a draft head, if it is outside the head's layer.
pub(super) fn of_draft_head(name: &str) -> Option<String> {
    find(DRAFT_HEAD, name)
}

/// The new name of a tensor that belongs to no layer.
pub(super) fn of_model(name: &str) -> Option<String> {
    find(MODEL, name)
}

/// The new name of a tensor within its layer.
pub(super) fn of_layer(architecture: &str, name: &str) -> Option<String> {
    let own: &[Table] = match architecture {
        "qwen3next" | "qwen35" | "qwen35moe" => &[DELTA_NET],
        "qwen4exp" => &[DELTA_NET, QWEN4],
        "gpt-oss" => &[&[("ffn_gate_inp", "mlp.router")]],
        "gemma3" | "gemma4" => &[GEMMA],
        _ => &[],
    };
    own.iter().chain([&LAYER]).find_map(|table| find(table, name))
}

pub(super) fn find(table: Table, name: &str) -> Option<String> {
    table.iter().find_map(|(old, new)| {
        let kind = name.strip_prefix(old).filter(|kind| ["", ".weight", ".bias"].contains(kind))?;
        Some(format!("{new}{kind}"))
    })
}
