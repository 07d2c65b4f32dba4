//! Files as people have them, sound and damaged, and a hub on loopback.

mod damage;
mod folder;
mod gguf;
mod hub;
mod mock_hub;
mod quantized;
mod streamed;
mod views;

use std::{
    fmt::{Debug, Display},
    path::{Path, PathBuf},
};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

#[track_caller]
fn assert_says(result: Result<impl Debug, impl Display>, parts: &[&str]) {
    let message = result.expect_err("it should be refused").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}
