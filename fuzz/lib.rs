//! The harnesses of the crates' own property tests, for the fuzzer to drive.

#[path = "../crates/checkpoint/tests/checkpoint/damage.rs"]
pub mod damage;
#[path = "../crates/chat/tests/chat/families.rs"]
pub mod families;
#[path = "../crates/chat/tests/chat/fixture.rs"]
pub mod fixture;
#[path = "../crates/chat/tests/chat/properties.rs"]
pub mod properties;
#[path = "../crates/chat/tests/chat/scripted.rs"]
pub mod scripted;

use std::path::{Path, PathBuf};

use volano_checkpoint::Checkpoint;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

/// What opens is also given to its family, which builds a program or refuses it.
pub fn open_and_build(harness: fn(&[u8], &Path) -> Option<Checkpoint>, input: &[u8]) {
    let scratch = tempfile::tempdir().unwrap();
    if let Some(checkpoint) = harness(input, scratch.path()) {
        let _ = volano_models::build(&checkpoint);
    }
}
