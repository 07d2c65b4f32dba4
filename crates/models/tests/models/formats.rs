//! However a model is stored, it becomes the same program.

use std::fs;

use safetensors::{SafeTensors, tensor::TensorView};
use serde_json::json;
use volano_models::Model;
use volano_program::{Matrix, Op};

use crate::fixture::{Variant, open, read_json};

fn matrices(model: &Model) -> Vec<&Matrix> {
    model.program.ops().iter().flat_map(Op::matrices).collect()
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
