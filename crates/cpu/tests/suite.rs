//! The back-end suite, on each instruction set, and what only a CPU promises.

use std::num::NonZeroUsize;

use volano_cpu::{Cpu, Isa};
use volano_program::{
    Capacity, Code, Device, Embed, Encoding, FloatType, Given, Grouped, Input, Kind, Matrix,
    Offset, Op, Output, PAGE_TOKENS, PageId, Program, ProgramBuilder, Project, Row, Scale, Select,
    Sequence, SlotId, Step, Weights, reference::Reference,
};
use volano_suite::{Decoder, TowerShape};

fn cpu(isa: Isa) -> Cpu {
    Cpu::with_isa(isa, NonZeroUsize::new(2)).expect("this processor lacks the instruction set")
}

/// AVX-512 or NEON, where the processor has it.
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

#[test]
fn streamed_experts() {
    volano_suite::streamed_experts(&Cpu::new(None));
    volano_suite::streamed_experts(&cpu(Isa::Portable));
}

#[test]
fn unreadable_experts() {
    volano_suite::unreadable_experts(&Cpu::new(None));
}

/// The bits of the logits that follow a sequence which is fed `chunk` tokens at a time.
fn last_logits(
    cpu: &dyn Device,
    program: &Program,
    kind: Kind,
    length: usize,
    chunk: usize,
) -> Vec<u32> {
    let pages = length.div_ceil(PAGE_TOKENS);
    let capacity =
        Capacity { pages, prompt_tokens: chunk, outputs: chunk, ..cpu.preferred_capacity() };
    let mut backend = cpu.load(program, &capacity, &|_| {}).unwrap();
    backend.admit(SlotId(0), &Sequence { budget: u32::MAX, ..Sequence::default() }).unwrap();
    let tokens: Vec<u32> = (0..length as u32).map(|i| i * i % 251).collect();
    for (position, tokens) in (0..).step_by(chunk).zip(tokens.chunks(chunk)) {
        let given = Given {
            kind,
            position,
            tokens: tokens.to_vec(),
            embeddings: vec![],
            output: Output::Sample,
        };
        let pages: Vec<_> = (0..pages as u32).map(PageId).collect();
        let window_pages = program.window().map_or(Vec::new(), |_| pages.clone());
        let row = Row {
            slot: SlotId(0),
            pages,
            window_pages,
            input: Input::Given(given),
            coordinates: Default::default(),
        };
        backend.forward(&Step { rows: vec![row] }).unwrap();
        backend.sample(&[]).unwrap();
        backend.receive().unwrap().remove(0).unwrap();
    }
    backend.logits().unwrap().into_iter().map(f32::to_bits).collect()
}

#[test]
fn bits_depend_on_neither_threads_nor_kind() {
    let wide = Decoder { layers: 1, width: 256, heads: 4, feed_forward: 256, ..Decoder::default() };
    let encodings = Encoding::ALL.map(|encoding| (Decoder { encoding, ..wide }, 150));
    // Long enough for attention to be split several times.
    let long = [
        Decoder { window: Some(700), ..Decoder::windowed() },
        Decoder::sparse(),
        Decoder::hybrid(),
        Decoder { indexed_blocks: Some(150), ..Decoder::indexed() },
    ];
    for (shape, length) in encodings.into_iter().chain(long.map(|shape| (shape, 1300))) {
        let program = shape.program();
        let bits = |threads, kind, chunk| {
            last_logits(&Cpu::new(NonZeroUsize::new(threads)), &program, kind, length, chunk)
        };
        let expected = bits(1, Kind::Prompt, length);
        assert_eq!(bits(2, Kind::Generated, 1), expected, "a token at a time: {shape:?}");
        let chunk = 103_usize.next_multiple_of(program.prompt_alignment());
        assert_eq!(bits(5, Kind::Prompt, chunk), expected, "five threads: {shape:?}");
    }
}

#[test]
fn a_tower_gives_the_same_bits_on_any_threads() {
    let shape = TowerShape { head_width: 72, ..TowerShape::default() };
    let [one, five] = [1, 5].map(|threads| {
        let mut encoder =
            Cpu::new(NonZeroUsize::new(threads)).load_tower(&shape.tower(), &|_| {}).unwrap();
        encoder.encode(&shape.picture([10, 15], 1)).unwrap()
    });
    assert_eq!(one, five);
}

fn valid_encodings() -> Vec<Grouped> {
    let integers = (2..=8).flat_map(|bits| [Code::signed(bits), Code::unsigned(bits)]);
    let floats = [FloatType::F32, FloatType::F16, FloatType::Bf16].map(Scale::Float);
    let mut all = Vec::new();
    for code in integers.chain([Code::Fp4, Code::Iq4, Code::Fp8]) {
        for scale in floats.into_iter().chain([Scale::TwoLevel, Scale::Fp8, Scale::PowerOfTwo]) {
            for offset in [Offset::None, Offset::LikeScale, Offset::ZeroPoint] {
                all.extend([16, 32, 64, 128].map(|group| Grouped { code, group, scale, offset }));
            }
        }
    }
    all.retain(|grouped| grouped.is_valid());
    all
}

/// One product, whose last block is as short as the encoding allows.
fn product(grouped: Grouped) -> Program {
    let (rows, columns) = (37, 256 + grouped.block());
    let table = Matrix::random(251, columns, Encoding::Float(FloatType::F32), 1.0, 1);
    let matrix = Matrix::random(rows, columns, Encoding::Grouped(grouped), 1.0, 2);
    let mut builder = ProgramBuilder::default();
    let [x, y, logits] = [columns, rows, rows].map(|width| builder.value(width));
    builder.push(Op::Embed(Embed { table, scale: 1.0, output: x }));
    builder.push(Op::Project(Project::new(x, Weights::Stacked(vec![matrix.into()]), y)));
    builder.push(Op::Select(Select { input: y, output: logits }));
    builder.finish().unwrap()
}

#[test]
fn every_valid_encoding_runs_on_every_instruction_set() {
    let cpus = Isa::ALL.map(|isa| Cpu::with_isa(isa, NonZeroUsize::new(1)));
    for grouped in valid_encodings() {
        let program = product(grouped);
        let expected = last_logits(&Reference, &program, Kind::Prompt, 8, 8);
        for cpu in cpus.iter().flatten() {
            let [alone, together] =
                [1, 8].map(|chunk| last_logits(cpu, &program, Kind::Prompt, 8, chunk));
            assert_eq!(alone, together, "{grouped:?} on {}", cpu.name());
            let pairs = alone.iter().zip(&expected).map(|(&a, &b)| [a, b].map(f32::from_bits));
            let (error, size) = pairs.fold((0.0, 0.0), |(error, size), [got, wanted]| {
                (error + (got - wanted).powi(2), size + wanted * wanted)
            });
            assert!((error / size).sqrt() < 2e-2, "{grouped:?} on {}", cpu.name());
        }
    }
}

#[test]
fn weights_take_little_more_than_in_a_file() {
    let bits_in_file = [
        (Grouped::symmetric(8), 8.5),
        (Grouped::two_level_affine(2), 2.625),
        (Grouped::two_level_symmetric(3), 3.4375),
        (Grouped::two_level_affine(4), 4.5),
        (Grouped::two_level_symmetric(6), 6.5625),
        (Grouped::zero_point(4, 128, FloatType::F16), 4.15625),
    ];
    for (grouped, bits) in bits_in_file {
        let shape = Decoder { width: 256, heads: 4, feed_forward: 256, ..Decoder::default() };
        let program = Decoder { encoding: Encoding::Grouped(grouped), ..shape }.program();
        let multiplied = program.ops()[1..].iter().flat_map(Op::matrices);
        let weights: usize = multiplied.map(|matrix| matrix.rows * matrix.columns).sum();
        let cpu = Cpu::new(None);
        let bytes = cpu.footprint(&program, &cpu.preferred_capacity()).unwrap().weights;
        assert!(8.0 * bytes as f64 <= 1.04 * bits * weights as f64, "{grouped:?}");
    }
}

#[test]
fn an_absurd_number_of_threads_is_refused() {
    let cpu = Cpu::new(NonZeroUsize::new(1_000_000));
    let loaded = cpu.load(&Decoder::default().program(), &cpu.preferred_capacity(), &|_| {});
    assert!(loaded.err().unwrap().to_string().contains("the limit is 1024"));
}
