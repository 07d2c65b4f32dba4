//! Finds the fixtures, and makes copies of them to change.

use std::{env, fs, path::PathBuf};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use volano_checkpoint::Checkpoint;
use volano_models::{Model, ModelError};

/// The fixtures that `scripts/convert_fixtures.py` also stores as GGUF.
pub const CONVERTED: [&str; 9] = [
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "qwen4_exp",
    "gpt_oss",
    "gemma3",
    "gemma4",
    "gemma4_moe",
];

/// The fixtures of `scripts/make_vision_fixtures.py`, in the folder `vision`.
pub const SEEING: [&str; 8] = [
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen4_exp",
    "gemma3",
    "gemma4",
    "gemma4_moe",
];

/// Searched for at run time, so that the executable may be run on another machine.
pub fn fixture(name: &str) -> PathBuf {
    let here = env::current_dir().unwrap();
    let mut folders = here.ancestors().map(|folder| folder.join("tests/fixtures"));
    folders.find(|folder| folder.is_dir()).expect("run this inside the repository").join(name)
}

pub fn read_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

pub fn open(name: &str) -> Model {
    volano_models::build(&Checkpoint::open_path(fixture(name)).unwrap()).unwrap()
}

/// A tensor's name, type, shape and bytes.
pub type Tensor = (String, Dtype, Vec<usize>, Vec<u8>);

/// A family's weights under another config.
pub struct Variant(pub TempDir);

impl Variant {
    pub fn new(family: &str, config: &Value) -> Self {
        let folder = tempdir().unwrap();
        for entry in fs::read_dir(fixture(family)).unwrap().map(Result::unwrap) {
            if entry.path().is_file() {
                fs::write(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap())
                    .unwrap();
            }
        }
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        Self(folder)
    }

    /// With the fields of `changes` in place of those of the family's text model.
    pub fn changed(family: &str, changes: Value) -> Self {
        let mut config = read_json(&format!("{family}/config.json"));
        let nested = config.get("text_config").is_some();
        let text = if nested { &mut config["text_config"] } else { &mut config };
        for (key, value) in changes.as_object().unwrap() {
            text[key] = value.clone();
        }
        Self::new(family, &config)
    }

    /// With the fields of `changes` in place of those of the object at `pointer` in a file.
    pub fn edited(family: &str, file: &str, pointer: &str, changes: Value) -> Self {
        let variant = Self::changed(family, json!({}));
        let mut settings = read_json(&format!("{family}/{file}"));
        let object = settings.pointer_mut(pointer).unwrap().as_object_mut().unwrap();
        object.extend(changes.as_object().unwrap().clone());
        fs::write(variant.0.path().join(file), settings.to_string()).unwrap();
        variant
    }

    /// With what `change` makes of each tensor in its place.
    pub fn with_tensors(self, change: impl FnMut(Tensor) -> Vec<Tensor>) -> Self {
        let path = self.0.path().join("model.safetensors");
        let bytes = fs::read(&path).unwrap();
        let stored = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let stored = stored
            .map(|(name, view)| (name, view.dtype(), view.shape().to_vec(), view.data().to_vec()));
        let tensors: Vec<_> = stored.flat_map(change).collect();
        let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
        self
    }

    pub fn build(&self) -> Result<Model, ModelError> {
        volano_models::build(&Checkpoint::open_path(self.0.path())?)
    }
}
