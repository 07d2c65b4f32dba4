//! The back-end suite, on each instruction set, and what only a CPU promises.

use std::num::NonZeroUsize;

use volano_cpu::{Cpu, Isa};
use volano_program::{
    Capacity, Device, Encoding, Given, Input, Kind, Output, PAGE_TOKENS, PageId, Program, Row,
    Sequence, SlotId, Step,
};
use volano_suite::Decoder;

fn cpu(isa: Isa) -> Cpu {
    Cpu::with_isa(isa, NonZeroUsize::new(2)).expect("this processor lacks the instruction set")
}

/// AVX-512 where the processor has it.
mod fastest {
    volano_suite::backend_tests! { device: super::Cpu::new(None), tolerance: 2e-2 }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    volano_suite::backend_tests! { device: super::cpu(super::Isa::Avx2), tolerance: 2e-2 }
}

mod portable {
    volano_suite::backend_tests! { device: super::cpu(super::Isa::Portable), tolerance: 2e-2 }
}

/// Long enough for attention to be split several times.
const LENGTH: usize = 1300;

/// The bits of the logits that follow a sequence which is fed `chunk` tokens at a time.
fn last_logits(cpu: &Cpu, program: &Program, kind: Kind, chunk: usize) -> Vec<u32> {
    let pages = LENGTH.div_ceil(PAGE_TOKENS);
    let capacity =
        Capacity { pages, prompt_tokens: chunk, outputs: chunk, ..cpu.preferred_capacity() };
    let mut backend = cpu.load(program, &capacity, &|_| {}).unwrap();
    backend.admit(SlotId(0), &Sequence { budget: u32::MAX, ..Sequence::default() }).unwrap();
    let tokens: Vec<u32> = (0..LENGTH as u32).map(|i| i * i % 251).collect();
    for (position, tokens) in (0..).step_by(chunk).zip(tokens.chunks(chunk)) {
        let given = Given {
            kind,
            position,
            tokens: tokens.to_vec(),
            embeddings: vec![],
            output: Output::Sample,
        };
        let pages = (0..pages as u32).map(PageId).collect();
        let row = Row { slot: SlotId(0), pages, window_pages: vec![], input: Input::Given(given) };
        backend.forward(&Step { rows: vec![row] }).unwrap();
        backend.sample(&[]).unwrap();
        backend.receive().unwrap().remove(0).unwrap();
    }
    backend.logits().unwrap().into_iter().map(f32::to_bits).collect()
}

#[test]
fn bits_depend_on_neither_threads_nor_kind() {
    for (encoding, window) in Encoding::ALL.into_iter().zip([None, Some(700)].into_iter().cycle()) {
        let shape = Decoder { width: 256, heads: 4, feed_forward: 256, ..Decoder::default() };
        let program = Decoder { encoding, window, ..shape }.program();
        let bits = |threads, kind, chunk| {
            last_logits(&Cpu::new(NonZeroUsize::new(threads)), &program, kind, chunk)
        };
        let expected = bits(1, Kind::Prompt, LENGTH);
        assert_eq!(bits(2, Kind::Generated, 1), expected, "{encoding}, a token at a time");
        assert_eq!(bits(5, Kind::Prompt, 103), expected, "{encoding}, five threads");
    }
}
