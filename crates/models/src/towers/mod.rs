//! Vision towers: one file for each kind, out of the blocks in `encoder`.

mod encoder;
pub(crate) mod gemma3;
pub(crate) mod gemma4;
mod processor;
pub(crate) mod qwen;

use std::sync::Arc;

use volano_checkpoint::{Checkpoint, Config, FileFormat};

use crate::{ModelError, Result, Vision};
use processor::Processor;

/// Builds one kind of tower.
pub(crate) type Build = fn(&Sources<'_>) -> Result<Vision>;

/// What a tower is built from.
pub(crate) struct Sources<'a> {
    /// It has the weights, and a config with a `vision_config`.
    checkpoint: &'a Checkpoint,
    /// The config of the model that reads the tower's vectors.
    text: &'a Config,
    processor: Processor,
}

/// Nothing, if the config is that of a text model alone. A GGUF does not say whether it is.
pub(crate) fn build(
    model: &Checkpoint,
    text: &Config,
    tower: Build,
) -> Option<Result<Vision, Arc<ModelError>>> {
    let build = || {
        let apart = model.projector()?;
        let checkpoint = apart.as_ref().unwrap_or(model);
        tower(&Sources { checkpoint, text, processor: Processor(checkpoint.processor()?) })
    };
    let may_see =
        model.format() == FileFormat::Gguf || model.config().raw("vision_config").is_some();
    may_see.then(|| build().map_err(Arc::new))
}

impl Sources<'_> {
    /// The tower's settings, with what transformers assumes of those that are left out.
    fn config(&self, defaults: &serde_json::Value) -> Result<Config> {
        Ok(self.checkpoint.config().section("vision_config")?.with_defaults(defaults))
    }

    /// The width of the vectors that the text model reads.
    fn text_width(&self) -> Result<usize> {
        Ok(self.text.size("hidden_size")?)
    }
}
