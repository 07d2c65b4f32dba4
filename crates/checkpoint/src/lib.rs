//! Reads model files for Volano.
//!
//! A [`Checkpoint`] is a config, named weights and [`Text`] data. Whatever the file format, config
//! keys and tensor names are those of Hugging Face transformers.

mod choice;
mod config;
mod error;
mod file;
mod folder;
mod gguf;
mod hub;
mod tensor;
mod text;
pub mod view;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use volano_program::Matrix;

use choice::Choice;
pub use config::{Config, Field, Positive};
pub use error::CheckpointError;
pub use hub::{Download, Hub, HubError};
use tensor::{Layout, Tensor, Tensors};
pub use text::{GgufVocabulary, Text, TokenType, TokenizerData};

/// The tensor that GGUF files store in place of llama3 scaling: what each rotary frequency is
/// divided by. It has no counterpart in transformers.
pub const ROTARY_DIVISORS: &str = "rope_freqs.weight";

/// A model's files, opened and checked. Weights and text data stay on disk until they are asked for.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    format: FileFormat,
    config: Config,
    tensors: Tensors,
}

/// How a checkpoint is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    /// A folder of safetensors and JSON files.
    Safetensors,
    /// A GGUF file, or several parts of one.
    Gguf,
}

impl Checkpoint {
    /// Opens a folder, a GGUF file, or a hub name such as `org/repo` or `org/repo:Q4_K_M`.
    /// `progress` hears of downloads.
    pub fn open(model: &str, progress: impl FnMut(Download)) -> Result<Self, CheckpointError> {
        if Path::new(model).exists() || !hub::is_name(model) {
            Self::open_path(model)
        } else {
            Self::open_path(Hub::from_environment().fetch(model, progress)?)
        }
    }

    /// Opens a folder or a GGUF file, and never uses the network.
    pub fn open_path(path: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        let path = path.as_ref();
        if !path.exists() {
            return Err(CheckpointError::NotFound(path.to_owned()));
        }
        if !path.is_dir() {
            return gguf::open(path);
        }
        match Choice::among(&path.display().to_string(), &file::list(path, 0)?, None)? {
            Choice::Safetensors => folder::open(path),
            Choice::Gguf(name) => gguf::open(&path.join(name)),
        }
    }

    /// The folder, or the first GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How it is stored.
    pub fn format(&self) -> FileFormat {
        self.format
    }

    /// The model's settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Reads the tokenizer, templates, end tokens and sampling defaults.
    pub fn text(&self) -> Result<Text, CheckpointError> {
        let mut text = match self.format {
            FileFormat::Safetensors => folder::text(&self.path, &self.config)?,
            FileFormat::Gguf => gguf::text(&self.path)?,
        };
        // An id that the model has no logit for can end nothing.
        let vocabulary = self.config.get("vocab_size")?.unwrap_or(usize::MAX);
        text.end_tokens.retain(|&id| (id as usize) < vocabulary);
        text.end_tokens.sort_unstable();
        text.end_tokens.dedup();
        Ok(text)
    }

    /// The names of the tensors that a model must have a place for, sorted. The tensors of a
    /// quantized module count as one `weight`; gpt-oss's `X_blocks` and `X_scales` as `X.weight`.
    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        let is_filler = |tensor: &Tensor| matches!(tensor.layout, Ok(Layout::Filler));
        self.tensors.iter().filter(move |(_, t)| !is_filler(t)).map(|(name, _)| name.as_str())
    }

    /// Whether it has this tensor.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// A matrix that must have this shape. Every call for one name gives the same identity.
    pub fn matrix(
        &self,
        name: &str,
        rows: usize,
        columns: usize,
    ) -> Result<Matrix, CheckpointError> {
        self.tensor(name)?.matrix(&[rows, columns])
    }

    /// Reads a vector that must have this length.
    pub fn vector(&self, name: &str, length: usize) -> Result<Vec<f32>, CheckpointError> {
        Ok(self.tensor(name)?.matrix(&[length])?.decode(0..length)?)
    }

    /// For each column of a matrix, the input that it multiplies, if they are out of order.
    pub fn column_order(&self, name: &str) -> Option<Arc<[u32]>> {
        match &self.tensors.get(name)?.layout {
            Ok(Layout::Quantized(weight)) => weight.order.clone(),
            _ => None,
        }
    }

    /// A tensor's shape, outermost first, if it has this tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|tensor| &tensor.shape[..])
    }

    /// A tensor of this shape as one matrix: that of each expert after that of another.
    pub fn stacked(&self, name: &str, shape: &[usize]) -> Result<Matrix, CheckpointError> {
        self.tensor(name)?.matrix(shape)
    }

    /// Reads a small tensor of this shape, such as a convolution or the biases of all experts.
    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, CheckpointError> {
        let matrix = self.tensor(name)?.matrix(shape)?;
        Ok(matrix.decode(0..matrix.rows)?)
    }

    /// Whether two tensors are copies of each other. It reads both as far as they agree.
    pub fn are_copies(&self, first: &str, second: &str) -> Result<bool, CheckpointError> {
        Ok(self.tensor(first)?.is_copy_of(self.tensor(second)?)?)
    }

    fn tensor(&self, name: &str) -> Result<&Arc<Tensor>, CheckpointError> {
        self.tensors.get(name).ok_or_else(|| CheckpointError::MissingTensor {
            path: self.path.clone(),
            tensor: name.to_owned(),
        })
    }
}
