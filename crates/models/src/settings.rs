//! The settings that all families share.

use serde_json::{Value, json};
use volano_checkpoint::{CheckpointError, Config, Positive};

/// More layers or a wider head than these is a damaged config.
const MAX_LAYERS: usize = 1024;
const MAX_HEAD_WIDTH: usize = 1024;

pub(crate) struct Settings {
    pub vocabulary: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    pub epsilon: f32,
    pub tied: bool,
}

impl Settings {
    pub fn read(config: &Config) -> Result<Self, CheckpointError> {
        refuse_other_maths(config)?;
        let size = |key| config.require(key).map(|Positive::<usize>(size)| size);
        let (width, heads) = (size("hidden_size")?, size("num_attention_heads")?);
        let settings = Self {
            vocabulary: size("vocab_size")?,
            width,
            mlp_width: size("intermediate_size")?,
            layers: size("num_hidden_layers")?,
            heads,
            kv_heads: config.positive("num_key_value_heads")?.unwrap_or(heads),
            head_width: config.positive("head_dim")?.unwrap_or(width / heads),
            epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6_f64) as f32,
            tied: config.flag("tie_word_embeddings")?,
        };
        if settings.layers > MAX_LAYERS {
            return Err(config.invalid("num_hidden_layers", format!("at most {MAX_LAYERS}")));
        }
        if !heads.is_multiple_of(settings.kv_heads) {
            return Err(config.invalid("num_key_value_heads", format!("a divisor of {heads}")));
        }
        let head_width = settings.head_width;
        if !(2..=MAX_HEAD_WIDTH).contains(&head_width) || !head_width.is_multiple_of(2) {
            let expected =
                format!("even and from 2 to {MAX_HEAD_WIDTH} (it comes to {head_width})");
            return Err(config.invalid("head_dim", expected));
        }
        Ok(settings)
    }

    /// Each layer's window. `layer_types` says which layers slide, or else all from `first` do.
    pub fn windows(
        &self,
        config: &Config,
        first: usize,
    ) -> Result<Vec<Option<usize>>, CheckpointError> {
        let window = || config.positive("sliding_window");
        let Some(types) = config.get::<Vec<String>>("layer_types")? else {
            let window_of = |layer| if layer < first { Ok(None) } else { window() };
            return (0..self.layers).map(window_of).collect();
        };
        if types.len() != self.layers {
            return Err(config.invalid("layer_types", format!("a list of {} items", self.layers)));
        }
        let window_of = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" => config.require("sliding_window").map(|Positive(w)| Some(w)),
            _ => Err(config.unsupported("layer_types", "it runs full and sliding attention")),
        };
        types.iter().map(window_of).collect()
    }
}

/// Settings by which variants of these families compute something else.
fn refuse_other_maths(config: &Config) -> Result<(), CheckpointError> {
    // Transformers knows this one function by two names.
    if config.raw("hidden_act").is_none_or(|name| name != "swish") {
        config.refuse_unless("hidden_act", &json!("silu"))?;
    }
    let neutral = [
        ("is_causal", json!(true)),
        ("use_bidirectional_attention", json!(false)),
        ("rope_interleaved", json!(false)),
        ("num_local_experts", json!(0)),
        ("per_layer_config", json!({})),
        ("attention_multiplier", Value::Null),
        ("attention_chunk_size", Value::Null),
        ("attn_logit_softcapping", Value::Null),
        ("final_logit_softcapping", Value::Null),
        ("dual_chunk_attention_config", Value::Null),
        ("no_rope_layers", Value::Null),
    ];
    neutral.iter().try_for_each(|(key, value)| config.refuse_unless(key, value))
}
