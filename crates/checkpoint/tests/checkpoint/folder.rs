use std::fs;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use volano_checkpoint::{Checkpoint, CheckpointError, Text, TokenizerData};

use crate::assert_says;

const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";

/// A file with one tensor `w` of 16 bytes.
pub fn safetensors(dtype: &str, shape: &[u64], end: u64) -> Vec<u8> {
    let header = json!({ "w": { "dtype": dtype, "shape": shape, "data_offsets": [0, end] } });
    let header = header.to_string().into_bytes();
    let data = [1_f32, 2.0, 3.0, 4.0].map(f32::to_le_bytes).concat();
    [(header.len() as u64).to_le_bytes().to_vec(), header, data].concat()
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempdir().unwrap())
            .json("config.json", json!({ "vocab_size": 10 }))
            .json("tokenizer.json", json!({}))
            .file("model.safetensors", safetensors("F32", &[2, 2], 16))
    }

    fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }

    fn json(self, name: &str, contents: Value) -> Self {
        self.file(name, contents.to_string())
    }

    fn without(self, name: &str) -> Self {
        fs::remove_file(self.0.path().join(name)).unwrap();
        self
    }

    fn open(&self) -> Result<Checkpoint, CheckpointError> {
        Checkpoint::open_path(self.0.path())
    }

    fn text(&self) -> Text {
        self.open().unwrap().text().unwrap()
    }
}

#[test]
fn tensors_are_checked_against_what_is_asked() {
    let folder = Folder::new();
    let checkpoint = folder.open().unwrap();
    assert_eq!(checkpoint.matrix("w", 2, 2).unwrap().decode(1..2).unwrap(), [3.0, 4.0]);
    assert_says(checkpoint.matrix("w", 1, 4), &["model.safetensors", "[2, 2]", "[1, 4]"]);
    assert_says(checkpoint.vector("v", 4), &["no tensor v"]);
    let integers = folder.file("model.safetensors", safetensors("I32", &[4], 16));
    assert_says(integers.open().unwrap().vector("w", 4), &["tensor w", "I32"]);
}

#[test]
fn damaged_weights_are_refused() {
    let sound = safetensors("F32", &[2, 2], 16);
    for (bytes, cause) in [
        (&sound[..sound.len() - 1], "ends inside tensor w"),
        (&sound[..20], "ends inside its header"),
        (&[], "ends inside its header"),
        (&[0xff; 64], "ends inside its header"),
        (&safetensors("F32", &[0, 2], 0), "zero"),
        (&safetensors("F32", &[3, 2], 16), "in its header"),
        (&safetensors("F32", &[1 << 62, 1 << 62], 16), "in its header"),
        (&safetensors("F32", &[1 << 40], 1 << 42), "ends inside tensor w"),
        (LFS_POINTER.as_bytes(), "git lfs pull"),
    ] {
        let folder = Folder::new().file("model.safetensors", bytes);
        assert_says(folder.open(), &["model.safetensors", cause]);
    }
}

#[test]
fn missing_and_damaged_files_are_named() {
    assert_says(Folder::new().without("config.json").open(), &["config.json", "missing"]);
    assert_says(Folder::new().without("model.safetensors").open(), &["neither safetensors nor"]);
    assert_says(Folder::new().file("config.json", "{\n,").open(), &["config.json", "line 2"]);
    assert_says(Folder::new().file("config.json", b"\xff").open(), &["config.json", "UTF-8"]);
    let quantized = json!({ "quantization_config": { "quant_method": "bitsandbytes" } });
    assert_says(Folder::new().json("config.json", quantized).open(), &["bitsandbytes", "GGUF"]);
    for (folder, cause) in [
        (Folder::new().without("tokenizer.json"), "no tokenizer"),
        (Folder::new().file("tokenizer.json", LFS_POINTER), "LFS"),
        (Folder::new().file("tokenizer.json", [0xff]), "damaged"),
    ] {
        assert_says(folder.open().unwrap().text(), &["tokenizer.json", cause]);
    }
}

#[test]
fn an_index_needs_every_shard_and_cannot_leave_its_folder() {
    let open = |shard: &str| {
        let index = json!({ "weight_map": { "w": "a.safetensors", "v": shard } });
        Folder::new()
            .without("model.safetensors")
            .file("a.safetensors", safetensors("F32", &[4], 16))
            .file("copy.safetensors", safetensors("F32", &[4], 16))
            .json("model.safetensors.index.json", index)
            .open()
    };
    assert!(open("a.safetensors").unwrap().contains("w"));
    assert_says(open("b.safetensors"), &["b.safetensors", "missing"]);
    assert_says(open("copy.safetensors"), &["tensor w", "twice"]);
    for outside in ["../a.safetensors", "/a.safetensors", "x/../../a.safetensors", ""] {
        assert_says(open(outside), &["weight_map.v", "inside the model's folder"]);
    }
}

#[test]
fn end_tokens_are_the_union_of_all_sources() {
    let folder = Folder::new()
        .json("config.json", json!({ "vocab_size": 10, "eos_token_id": 2 }))
        .json("generation_config.json", json!({ "eos_token_id": [3, 2.0, -1, 10] }))
        .json("tokenizer_config.json", json!({ "eos_token": { "content": "<end>" } }))
        .json("special_tokens_map.json", json!({ "eos_token": "</s>", "bos_token": "<s>" }));
    let text = folder.text();
    assert_eq!(text.end_tokens, [2, 3]);
    assert_eq!(text.end_strings, ["</s>", "<end>"]);
    assert_eq!(Vec::from_iter(text.special_tokens.values()), ["<s>", "<end>"]);
}

#[test]
fn templates_are_found_wherever_transformers_keeps_them() {
    let sources = |folder: &Folder| -> Vec<String> {
        folder.text().templates.iter().map(|(name, source)| format!("{name}={source}")).collect()
    };
    let folder = Folder::new();
    assert!(sources(&folder).is_empty());
    let folder = folder.json("chat_template.json", json!({ "chat_template": "a" }));
    assert_eq!(sources(&folder), ["default=a"]);
    let folder = folder.json("tokenizer_config.json", json!({ "chat_template": "b" }));
    assert_eq!(sources(&folder), ["default=b"]);
    let list = json!([{ "name": "default", "template": "c" }, { "name": "rag", "template": "d" }]);
    let folder = folder.json("tokenizer_config.json", json!({ "chat_template": list }));
    assert_eq!(sources(&folder), ["default=c", "rag=d"]);
    let folder = folder
        .file("chat_template.jinja", "\u{feff}e")
        .file("additional_chat_templates/tool_use.jinja", "f");
    assert_eq!(sources(&folder), ["default=e", "tool_use=f"]);
}

#[test]
fn sampling_defaults_follow_the_generation_config() {
    let sampling = |config| Folder::new().json("generation_config.json", config).text().sampling;
    let set = sampling(json!({
        "temperature": 0.5, "top_k": 20.0, "top_p": 0.75, "min_p": null, "repetition_penalty": 2,
    }));
    assert_eq!((set.temperature, set.top_k, set.top_p, set.min_p), (0.5, 20, 0.75, 0.0));
    assert_eq!(set.repetition_penalty, 2.0);
    assert_eq!(sampling(json!({ "do_sample": true, "top_k": -1 })), Default::default());
    assert!(sampling(json!({ "do_sample": false, "temperature": 0.5 })).is_greedy());
    assert!(sampling(json!({})).is_greedy());
}

#[test]
fn byte_order_marks_are_read() {
    let utf16: Vec<u8> = "\u{feff}{\"a\": 3}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let folder = Folder::new().file("config.json", utf16).file("tokenizer.json", "\u{feff}{}\r\n");
    assert_eq!(folder.open().unwrap().config().require::<usize>("a").unwrap(), 3);
    assert!(matches!(folder.text().tokenizer, TokenizerData::Json(json) if json == "{}\r\n"));
}
