#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    volano_fuzz::properties::tool_calls(input);
});
