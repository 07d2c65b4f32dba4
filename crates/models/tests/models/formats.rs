//! However a model is stored, it becomes the same program.

use std::fs;

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::json;
use volano_checkpoint::Checkpoint;
use volano_models::Model;
use volano_program::{FloatType, Matrix, Op, Program};

use crate::fixture::{CONVERTED, Tensor, Variant, fixture, open, read_json};

fn matrices(model: &Model) -> Vec<&Matrix> {
    let tower = model.vision.iter().flatten().map(|vision| vision.tower.program());
    [&model.program]
        .into_iter()
        .chain(tower)
        .flat_map(Program::ops)
        .flat_map(Op::matrices)
        .collect()
}

fn is_tied(model: &Model) -> bool {
    let matrices = matrices(model);
    matrices[0].identity() == matrices[matrices.len() - 1].identity()
}

#[test]
fn a_gguf_has_the_weights_of_the_same_checkpoint_in_safetensors() {
    for (file, family, case) in
        [("llama-llama3-00002-of-00002", "llama", "llama3"), ("qwen3-yarn", "qwen3", "yarn")]
    {
        let gguf = open(&format!("gguf/{file}.gguf"));
        let variant =
            Variant::new(family, &read_json(&format!("{family}/cases/{case}.json"))["new"]);
        let folder = variant.build().unwrap();
        let outline = |m: &Model| (m.family, m.context, is_tied(m), m.program.ops().len());
        assert_eq!(outline(&gguf), outline(&folder));
        for (ours, theirs) in matrices(&gguf).into_iter().zip(matrices(&folder)) {
            // The second range starts and ends inside a head.
            for rows in [0..ours.rows, 29..37] {
                assert_eq!(ours.decode(rows.clone()).unwrap(), theirs.decode(rows).unwrap());
            }
        }
    }
}

#[test]
fn a_stored_head_is_tied_only_if_it_is_a_copy() {
    assert!(is_tied(&open("qwen3")) && !is_tied(&open("llama")));
    let different = Variant::changed("llama", json!({ "tie_word_embeddings": true }));
    assert!(!is_tied(&different.build().unwrap()));

    let copied = Variant::changed("qwen3", json!({}));
    let path = copied.0.path().join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let head = ("lm_head.weight", file.tensor("model.embed_tokens.weight").unwrap());
    let tensors: Vec<(&str, TensorView<'_>)> = file.iter().chain([head]).collect();
    fs::write(path, safetensors::serialize(tensors, None).unwrap()).unwrap();
    assert!(is_tied(&copied.build().unwrap()));
}

#[test]
fn nulls_and_floats_change_nothing() {
    let changes = json!({
        "hidden_size": 72.0, "num_hidden_layers": 2.0, "head_dim": null, "rope_scaling": null,
        "layer_types": null, "quantization_config": null, "partial_rotary_factor": 1.0,
    });
    let changed = Variant::changed("qwen2", changes).build().unwrap();
    assert_eq!(format!("{changed:?}"), format!("{:?}", open("qwen2")));
}

#[test]
fn yarn_stretches_the_context() {
    let yarn = json!({ "type": "yarn", "factor": 4, "original_max_position_embeddings": 256 });
    let stretched = Variant::changed("qwen3", json!({ "rope_scaling": yarn })).build().unwrap();
    assert_eq!((open("qwen3").context, stretched.context), (256, 1024));
}

#[test]
fn parameters_are_counted_alike_in_every_form() {
    for family in CONVERTED {
        let config = Checkpoint::open_random(fixture(family), None).unwrap();
        let others =
            [open(&format!("converted/{family}.gguf")), volano_models::build(&config).unwrap()];
        assert_eq!(others.map(|model| model.parameters), [open(family).parameters; 2], "{family}");
    }
    // These store their parameters and nothing else.
    for family in ["qwen3", "qwen3_moe", "gpt_oss"] {
        let bytes = fs::read(fixture(family).join("model.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let sizes = file.iter().map(|(_, tensor)| tensor.shape().iter().product::<usize>());
        assert_eq!(open(family).parameters, sizes.sum::<usize>());
    }
}

/// The count is that of transformers, for the sizes of Qwen3.8-Flash-Next.
#[test]
fn the_largest_model_is_built_from_its_config_without_making_its_weights() {
    let sizes = json!({
        "model_type": "qwen4_exp_text", "vocab_size": 248_320, "hidden_size": 2560,
        "num_hidden_layers": 48, "num_attention_heads": 24, "linear_num_value_heads": 48,
        "partial_rotary_factor": 0.25, "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640, "ple_layer_ids": [2], "eos_token_id": 0,
        "indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    });
    let folder = Variant::new("qwen4_exp", &sizes);
    let random = Checkpoint::open_random(folder.0.path(), "q4_k".parse().ok()).unwrap();
    assert_eq!(volano_models::build(&random).unwrap().parameters, 176_943_899_520);
}

/// What MLX stores for one of Qwen's tensors, with or without the one in its norms.
fn as_mlx((name, dtype, shape, bytes): Tensor, adds_one: bool) -> Vec<Tensor> {
    let name = format!("language_model.{name}").replace("shard_", "shards.");
    let name = if name.ends_with("_proj") { name.replace("experts.", "switch_mlp.") } else { name };
    if let Some(module) = name.strip_suffix("gate_up_proj") {
        let half = |part: &str, first| {
            let halves = bytes.chunks(bytes.len() / shape[0] / 2).skip(first).step_by(2);
            let shape = vec![shape[0], shape[1] / 2, shape[2]];
            (
                format!("{module}{part}_proj.weight"),
                dtype,
                shape,
                halves.flatten().copied().collect(),
            )
        };
        return vec![half("gate", 0), half("up", 1)];
    }
    vec![if name.ends_with("down_proj") {
        (name + ".weight", dtype, shape, bytes)
    } else if name.contains("conv1d") {
        (name, dtype, vec![shape[0], shape[2], 1], bytes)
    } else if adds_one && name.contains("norm") && !name.contains("linear_attn") {
        let mut weights = vec![0.0; shape[0]];
        FloatType::Bf16.decode(&bytes, &mut weights);
        (name, Dtype::F32, shape, weights.iter().flat_map(|w| (w + 1.0).to_le_bytes()).collect())
    } else {
        (name, dtype, shape, bytes)
    }]
}

#[test]
fn mlx_moves_and_changes_tensors_but_not_the_model() {
    for (family, adds_one) in [("qwen3_5_moe", true), ("qwen4_exp", true), ("qwen4_exp", false)] {
        let variant = Variant::changed(family, json!({})).with_tensors(|x| as_mlx(x, adds_one));
        assert_same(&variant.build().unwrap(), &open(family));
    }
}

#[test]
fn the_n_gram_hashes_follow_from_the_config_unless_they_are_stored() {
    let without = |tensor: Tensor| if tensor.1 == Dtype::I64 { vec![] } else { vec![tensor] };
    let derived = Variant::changed("qwen4_exp", json!({})).with_tensors(without);
    assert_same(&derived.build().unwrap(), &open("qwen4_exp"));
    let stored = Variant::changed("qwen4_exp", json!({ "seed": 5, "ngram_vocab_size_base": 20 }));
    assert_same(&stored.build().unwrap(), &open("qwen4_exp"));
}

#[track_caller]
pub fn assert_same(ours: &Model, theirs: &Model) {
    assert!(format!("{ours:?}") == format!("{theirs:?}"), "the ops differ");
    for (ours, theirs) in matrices(ours).into_iter().zip(matrices(theirs)) {
        assert_eq!(ours.decode(0..ours.rows).unwrap(), theirs.decode(0..theirs.rows).unwrap());
    }
}
