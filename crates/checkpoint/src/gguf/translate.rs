//! Gives a GGUF file's metadata and tensors the names that transformers uses.

use std::path::Path;

use serde_json::{Map, Value};

use super::header::TensorEntry;
use crate::{CheckpointError, Config, Positive};

/// Metadata keys, less the architecture that they start with.
const KEYS: [(&str, &str); 16] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("expert_count", "num_local_experts"),
    ("hidden_activation", "hidden_act"),
    ("attention.head_count", "num_attention_heads"),
    // Replaced by the next, if the file has that.
    ("attention.head_count", "num_key_value_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.causal", "is_causal"),
    ("attention.scale", "attention_multiplier"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("rope.freq_base", "rope_theta"),
];

/// The same, for keys of `rope_scaling`.
const ROTARY_KEYS: [(&str, &str); 8] = [
    ("rope.scaling.type", "rope_type"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

const MODULES: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

const LAYER_MODULES: [(&str, &str); 11] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

/// A file's metadata, and the architecture whose conventions it follows.
pub(super) struct Translator<'a> {
    metadata: &'a Config,
    architecture: String,
}

impl<'a> Translator<'a> {
    pub fn new(metadata: &'a Config) -> Result<Self, CheckpointError> {
        Ok(Self { metadata, architecture: metadata.require("general.architecture")? })
    }

    /// What GGUF leaves to the presence and the shapes of `tensors` becomes a setting too.
    pub fn config(&self, path: &Path, tensors: &[&TensorEntry]) -> Result<Config, CheckpointError> {
        let tensor = |name: &str| tensors.iter().find(|tensor| tensor.name == name);
        let mut fields = self.renamed(&KEYS);
        let mut set = |key: &str, value: Value| fields.insert(key.to_owned(), value);

        // Mistral is stored as llama, which it equals but for its window.
        let window = self.metadata.raw(&self.key("attention.sliding_window")).filter(|w| *w != 0);
        let mistral = self.architecture == "llama" && window.is_some();
        set("model_type", if mistral { "mistral" } else { &self.architecture }.into());
        set("sliding_window", window.cloned().into());
        set("use_sliding_window", window.is_some().into());
        if let Some(Value::Array(slides)) =
            self.metadata.raw(&self.key("attention.sliding_window_pattern"))
        {
            let name = |slides| if slides { "sliding_attention" } else { "full_attention" };
            set("layer_types", slides.iter().map(|slides| name(slides == true)).collect());
        }

        let vocabulary = tensor("token_embd.weight").and_then(|table| table.shape.first());
        set("vocab_size", vocabulary.copied().into());
        set("tie_word_embeddings", tensor("output.weight").is_none().into());
        set("attention_bias", tensor("blk.0.attn_output.bias").is_some().into());
        set("mlp_bias", tensor("blk.0.ffn_down.bias").is_some().into());
        set("rope_scaling", self.rotary_scaling()?.into());
        if let Ok(width) = self.head_width() {
            let rotated = self.metadata.get::<f64>(&self.key("rope.dimension_count"))?;
            set("head_dim", width.into());
            set("partial_rotary_factor", rotated.map(|rotated| rotated / width as f64).into());
        }
        Ok(Config::new(path, fields))
    }

    /// A tensor's new name, and the run of rows that the converter interleaved, if it did.
    pub fn tensor(&self, name: &str) -> Result<(String, Option<usize>), CheckpointError> {
        let find = |table: &[(&str, &'static str)], module: &str| {
            table.iter().find(|entry| entry.0 == module).map(|entry| entry.1)
        };
        let parts: Vec<&str> = name.split('.').collect();
        let renamed = match parts[..] {
            [module, kind] => find(&MODULES, module).map(|module| format!("{module}.{kind}")),
            ["blk", layer, module, kind] => find(&LAYER_MODULES, module)
                .map(|module| format!("model.layers.{layer}.{module}.{kind}")),
            _ => None,
        };
        // Llama's files put the two elements that rotate together side by side.
        let interleaved = self.architecture == "llama"
            && matches!(parts[..], ["blk", _, "attn_q" | "attn_k", "weight" | "bias"]);
        let run = interleaved.then(|| self.head_width()).transpose()?;
        Ok((renamed.unwrap_or_else(|| name.to_owned()), run))
    }

    fn head_width(&self) -> Result<usize, CheckpointError> {
        if let Some(width) = self.metadata.positive(&self.key("attention.key_length"))? {
            return Ok(width);
        }
        let size = |key| self.metadata.require(&self.key(key)).map(|Positive::<usize>(size)| size);
        Ok(size("embedding_length")? / size("attention.head_count")?)
    }

    fn rotary_scaling(&self) -> Result<Map<String, Value>, CheckpointError> {
        for key in ["rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"] {
            self.metadata.refuse_unless(&self.key(key), &1.into())?;
        }
        let mut scaling = self.renamed(&ROTARY_KEYS);
        // A factor alone is linear. A factor of zero, or the type "none", turns scaling off.
        let kind = scaling.entry("rope_type").or_insert("linear".into()).clone();
        let factor = scaling.get("factor").filter(|factor| factor.as_f64() != Some(0.0));
        if kind == "none" || (kind == "linear" && factor.is_none()) {
            scaling.clear();
        }
        Ok(scaling)
    }

    fn renamed(&self, keys: &[(&str, &str)]) -> Map<String, Value> {
        let value = |key| self.metadata.raw(&self.key(key)).cloned();
        keys.iter().filter_map(|&(old, new)| Some((new.to_owned(), value(old)?))).collect()
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}
