#![no_main]

use volano_fuzz::{damage, open_and_build};

libfuzzer_sys::fuzz_target!(|input: &[u8]| open_and_build(damage::gguf, input));
