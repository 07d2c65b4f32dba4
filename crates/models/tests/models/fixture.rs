//! Finds the fixtures, and makes copies of them to change.

use std::{env, fs, path::PathBuf};

use serde_json::Value;
use tempfile::{TempDir, tempdir};
use volano_checkpoint::Checkpoint;
use volano_models::{Model, ModelError};

/// The fixtures that `scripts/convert_fixtures.py` also stores as GGUF.
pub const CONVERTED: [&str; 8] = [
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "gpt_oss",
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

/// A family's weights under another config.
pub struct Variant(pub TempDir);

impl Variant {
    pub fn new(family: &str, config: &Value) -> Self {
        let folder = tempdir().unwrap();
        for entry in fs::read_dir(fixture(family)).unwrap().map(Result::unwrap) {
            if entry.file_name().to_string_lossy().starts_with("model") {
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

    pub fn build(&self) -> Result<Model, ModelError> {
        volano_models::build(&Checkpoint::open_path(self.0.path())?)
    }
}
