//! A config that cannot be honoured is refused, by the name of what is wrong.

use serde_json::{Value, json};

use crate::fixture::Variant;

#[track_caller]
fn refuses(family: &str, changes: Value, cause: &str) {
    let message = Variant::changed(family, changes).build().expect_err(cause).to_string();
    assert!(message.contains(cause), "{message:?} lacks {cause:?}");
}

#[test]
fn unknown_families_and_rotary_types() {
    refuses("llama", json!({ "model_type": "mamba" }), "mamba model, but Volano runs");
    refuses("llama", json!({ "model_type": null }), "`model_type` is missing");
    let dynamic = json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } });
    refuses("llama", dynamic, r#"`rope_scaling.type` is "dynamic""#);
    let long = json!({ "rope_parameters": { "rope_type": "longrope" } });
    refuses("llama", long, r#"`rope_parameters.rope_type` is "longrope""#);
    let linear = json!({ "rope_scaling": { "rope_type": "linear" } });
    refuses("llama", linear, "`rope_scaling.factor` is missing");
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
    refuses("qwen3", json!({ "tie_word_embeddings": false }), "no tensor lm_head.weight");
    refuses("qwen3", json!({ "layer_types": ["full_attention"] }), "a list of 2");
    let sliding = json!({ "layer_types": ["sliding_attention", "full_attention"] });
    refuses("qwen2", sliding, "use_sliding_window");
}
