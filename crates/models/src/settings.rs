//! The settings that all families share.

use serde_json::{Value, json};
use volano_checkpoint::{CheckpointError, Config};

use crate::Result;

/// More layers than this is a damaged config.
pub(crate) const MAX_LAYERS: usize = 1024;
/// So is a wider head than this.
pub(crate) const MAX_HEAD_WIDTH: usize = 1024;
/// And a wider vector, where the config alone decides that one is made.
pub(crate) const MAX_WIDTH: usize = 1 << 18;

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub vocabulary: usize,
    pub width: usize,
    pub layers: usize,
}

impl Settings {
    pub fn read(config: &Config) -> Result<Self> {
        let layers = size_up_to(config, "num_hidden_layers", MAX_LAYERS)?;
        let (vocabulary, width) = (config.size("vocab_size")?, config.size("hidden_size")?);
        Ok(Self { vocabulary, width, layers })
    }

    /// For each layer, whether it is of this `kind` rather than full attention. `layer_types` says,
    /// or else `usual` does.
    pub fn layers_of_kind(
        &self,
        config: &Config,
        kind: &str,
        usual: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let key = "layer_types";
        let Some(types) = config.get::<Vec<String>>(key)? else {
            return Ok((0..self.layers).map(usual).collect());
        };
        if types.len() != self.layers {
            return Err(config.invalid(key, format!("a list of {} items", self.layers)).into());
        }
        if types.iter().any(|found| found != kind && found != "full_attention") {
            let way_out = format!("in this family it runs full_attention and {kind}");
            return Err(config.unsupported(key, way_out).into());
        }
        Ok(types.iter().map(|found| found == kind).collect())
    }

    /// Each layer's window. Without `layer_types`, the `usual` layers slide if there is a window.
    pub fn windows(
        &self,
        config: &Config,
        usual: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let key = "sliding_window";
        let usual = |layer| usual(layer) && config.raw(key).is_some();
        let slides = self.layers_of_kind(config, "sliding_attention", usual)?;
        slides.iter().map(|slides| Ok(slides.then(|| config.size(key)).transpose()?)).collect()
    }
}

pub(crate) fn size_up_to(config: &Config, key: &str, most: usize) -> Result<usize> {
    match config.size(key)? {
        size if size <= most => Ok(size),
        _ => Err(config.invalid(key, format!("at most {most}")).into()),
    }
}

/// Refuses the settings by which variants of a family compute something else, but for those that
/// it `understands`.
pub(crate) fn refuse_other_maths(
    config: &Config,
    understands: &[&str],
) -> Result<(), CheckpointError> {
    // Transformers knows this one function by two names.
    let silu =
        |key| if config.raw(key).is_some_and(|name| name == "swish") { "swish" } else { "silu" };
    let neutral = [
        ("hidden_act", json!(silu("hidden_act"))),
        ("output_gate_type", json!(silu("output_gate_type"))),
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
    let mut foreign = neutral.iter().filter(|(key, _)| !understands.contains(key));
    foreign.try_for_each(|(key, value)| config.refuse_unless(key, value))
}
