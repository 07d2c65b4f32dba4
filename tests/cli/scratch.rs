//! A tiny model in a folder of its own, and the command to run on it.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub const SHARD: &str = "model-00002-of-00002.safetensors";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// A seeded Llama with a context of 256, a token for each character, and no end token.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self::of("llama")
    }

    /// The same with the weights of another fixture.
    pub fn of(name: &str) -> Self {
        let model = Self(TempDir::new().unwrap());
        let files = fs::read_dir(fixture(name)).unwrap().map(Result::unwrap);
        for file in files.filter(|file| file.path().is_file()) {
            fs::copy(file.path(), model.path().join(file.file_name())).unwrap();
        }
        model.configure("eos_token_id", Value::Null);
        model.write("generation_config.json", r#"{"do_sample": true}"#);
        let characters = (' '..='~').chain(['é']).map(String::from);
        let vocab: Map<_, _> = characters.zip((0..).map(Value::from)).collect();
        let tokenizer = json!({
            "version": "1.0",
            "added_tokens": [],
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
            "decoder": {"type": "Fuse"},
        });
        model.write("tokenizer.json", tokenizer.to_string());
        let template = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}";
        model.write("chat_template.jinja", template);
        model
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path().join(file)).unwrap()
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path().join(file), contents).unwrap();
    }

    pub fn remove(&self, file: &str) {
        fs::remove_file(self.path().join(file)).unwrap();
    }

    pub fn configure(&self, field: &str, value: Value) {
        let mut config: Value = serde_json::from_slice(&self.read("config.json")).unwrap();
        config[field] = value;
        self.write("config.json", config.to_string());
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::new(volano("run", self.path(), arguments), b"")
    }
}

/// The command, on one thread of the CPU and away from the hub.
pub fn volano(action: &str, model: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_volano"));
    command.arg(action).arg(model).args(arguments).args(["--device", "cpu", "--threads", "1"]);
    command.env("HF_HUB_OFFLINE", "1");
    command
}

/// A command that has ended.
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn new(mut command: Command, input: &[u8]) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        // It may refuse its input before it has read all of it.
        let _ = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap().into()
    }

    #[track_caller]
    pub fn output(&self) -> &str {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        &self.stdout
    }

    /// Asserts that it failed with one line of error that has all of `phrases`.
    #[track_caller]
    pub fn assert_refused(&self, phrases: &[&str]) {
        assert_eq!((self.code, &*self.stdout), (Some(1), ""), "{}", self.stderr);
        let lines = self.stderr.lines().filter(|line| !line.starts_with("running on"));
        let [line] = lines.collect::<Vec<_>>()[..] else { panic!("not one line: {}", self.stderr) };
        assert!(line.starts_with("error: ") && phrases.iter().all(|p| line.contains(p)), "{line}");
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        Self { code: output.status.code(), stdout, stderr }
    }
}
