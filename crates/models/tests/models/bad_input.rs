//! A config that cannot be honoured is refused, by the name of what is wrong.

use serde_json::{Value, json};
use volano_checkpoint::Checkpoint;

use crate::fixture::Variant;

#[track_caller]
fn refuses(family: &str, changes: Value, cause: &str) {
    let message = Variant::changed(family, changes).build().expect_err(cause).to_string();
    assert!(message.contains(cause), "{message:?} lacks {cause:?}");
}

#[test]
fn unknown_families_and_rotary_types() {
    refuses("llama", json!({ "model_type": "mamba" }), r#"`model_type` is "mamba""#);
    refuses("llama", json!({ "model_type": null }), "`model_type` is missing");
    let dynamic = json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } });
    refuses("llama", dynamic, r#"`rope_scaling.type` is "dynamic""#);
    let long = json!({ "rope_parameters": { "rope_type": "longrope" } });
    refuses("llama", long, r#"`rope_parameters.rope_type` is "longrope""#);
    let linear = json!({ "rope_scaling": { "rope_type": "linear" } });
    refuses("llama", linear, "`rope_scaling.factor` is missing");
}

#[test]
fn a_config_alone_shows_other_maths() {
    let spiral = json!({ "rope_type": "spiral" });
    for (family, changes, cause) in [
        ("llama", json!({ "rope_parameters": spiral }), "spiral"),
        ("gemma4", json!({ "rope_parameters": { "full_attention": spiral } }), "spiral"),
        ("qwen3", json!({ "hidden_act": "gelu" }), "hidden_act"),
    ] {
        let variant = Variant::changed(family, changes);
        let checkpoint = Checkpoint::open_path(variant.0.path()).unwrap();
        let message = volano_models::check_config(checkpoint.config()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn absurd_sizes() {
    let sizes = [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "sliding_window",
        "max_position_embeddings",
    ];
    for key in sizes {
        for value in [json!(0), json!(-4), json!(2.5), json!(1e300), json!(u64::MAX), json!("8")] {
            refuses("mistral", json!({ key: value }), key);
        }
    }
    for key in ["num_hidden_layers", "num_key_value_heads", "head_dim"] {
        refuses("mistral", json!({ key: 1 << 30 }), key);
    }
    for key in ["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"] {
        refuses("mistral", json!({ key: 1 << 30 }), "has shape");
    }
    refuses("mistral", json!({ "rms_norm_eps": -1 }), "rms_norm_eps");
    refuses("mistral", json!({ "rope_parameters": { "rope_theta": 0 } }), "rope_theta");
}

#[test]
fn maths_that_is_not_implemented() {
    for (key, value) in [
        ("hidden_act", json!("gelu")),
        ("partial_rotary_factor", json!(0.5)),
        ("is_causal", json!(false)),
        ("final_logit_softcapping", json!(30)),
        ("dual_chunk_attention_config", json!({ "chunk_size": 8 })),
        ("layer_types", json!(["full_attention", "linear_attention"])),
    ] {
        refuses("qwen3", json!({ key: value }), &format!("`{key}` is {value}, which Volano"));
    }
}

#[test]
fn a_config_that_disagrees_with_the_weights() {
    refuses("llama", json!({ "num_hidden_layers": 3 }), "no tensor model.layers.2.");
    refuses("llama", json!({ "num_hidden_layers": 1 }), "has the tensor model.layers.1.");
    refuses("llama", json!({ "mlp_bias": false }), "model.layers.0.mlp.down_proj.bias");
    refuses("llama", json!({ "num_key_value_heads": 4 }), "k_proj.weight has shape [128, 64]");
    refuses("qwen4_exp", json!({ "split_ngram_parts": 13 }), "ngram_embedding.shard_12.weight");
    refuses("qwen4_exp", json!({ "ple_layer_ids": [] }), "has the tensor model.layers.0.ple.");
    refuses("qwen3", json!({ "tie_word_embeddings": false }), "no tensor lm_head.weight");
    refuses("qwen3", json!({ "layer_types": ["full_attention"] }), "a list of 2");
    let sliding = json!({ "layer_types": ["sliding_attention", "full_attention"] });
    refuses("qwen2", sliding, "use_sliding_window");
}

#[test]
fn absurd_sizes_of_experts_and_recurrent_layers() {
    let hybrid = [
        "num_experts",
        "num_experts_per_tok",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
        "linear_conv_kernel_dim",
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_key_head_dim",
        "linear_value_head_dim",
    ];
    for (family, keys) in [
        ("qwen3_next", &hybrid[..]),
        ("qwen3_5_moe", &hybrid),
        ("qwen4_exp", &hybrid),
        ("qwen4_exp", &["hc_count", "hc_lowrank", "ple_embed_dim", "ple_conv_kernel_size"]),
        ("qwen4_exp", &["ngram_size", "heads_per_ngram", "split_ngram_parts"]),
        ("qwen4_exp", &["indexer_n_heads", "indexer_head_dim", "indexer_compress_ratio"]),
        ("gpt_oss", &["num_local_experts", "intermediate_size"]),
        ("gemma4", &["global_head_dim", "vocab_size_per_layer_input"]),
        ("gemma4_moe", &["top_k_experts", "num_global_key_value_heads"]),
    ] {
        for &key in keys {
            for value in [json!(0), json!(-4), json!(u64::MAX)] {
                refuses(family, json!({ key: value }), key);
            }
            Variant::changed(family, json!({ key: 1 << 30 })).build().expect_err(key);
        }
    }
}

#[test]
fn settings_that_the_sparse_and_hybrid_families_cannot_honour() {
    for (family, key, value) in [
        ("qwen3_moe", "num_experts_per_tok", json!(6)),
        ("qwen3_5", "attn_output_gate", json!(false)),
        ("qwen3_5", "output_gate_type", json!("sigmoid")),
        ("qwen3_5", "layer_types", json!(["linear_attention", "sliding_attention"])),
        ("qwen3_next", "partial_rotary_factor", json!(1.5)),
        ("qwen3_next", "linear_num_value_heads", json!(3)),
        ("qwen4_exp", "output_gate_type", json!("tanh")),
        ("qwen4_exp", "indexer_kv_heads", json!(2)),
        ("qwen4_exp", "indexer_compress_ratio", json!(3)),
        ("qwen4_exp", "ple_layer_ids", json!([0])),
        ("qwen4_exp", "eos_token_id", json!([])),
        ("gpt_oss", "swiglu_limit", json!(-1)),
        ("gemma3", "attn_logit_softcapping", json!(50)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma3", "hidden_activation", json!("gelu")),
        ("gemma3", "rope_parameters", json!({ "rope_theta": 100 })),
        ("gemma4", "use_bidirectional_attention", json!("all")),
    ] {
        refuses(family, json!({ key: value }), &format!("{key}` is {value}"));
    }
    refuses("gemma4_moe", json!({ "num_kv_shared_layers": 1 }), "an earlier layer of each kind");
    let window = json!({ "per_layer_config": { "01": { "sliding_window": 8 } } });
    refuses("gemma4", window, "`text_config.per_layer_config.01.sliding_window` is 8");
    refuses(
        "gemma4_moe",
        json!({ "enable_moe_block": false }),
        "has the tensor model.layers.0.exp",
    );
}
