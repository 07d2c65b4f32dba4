//! Measures how far the back ends stray from an f32 run of the same weights.
//!
//!     cargo run --release -p volano-models --example divergence MODEL TOKENS [LOGITS...]
//!
//! `TOKENS` holds ids as 32-bit integers. Each `LOGITS` file holds another engine's f32 logits for
//! every position, and is measured in the same way.

use std::{env, error::Error, fs};

use volano_checkpoint::Checkpoint;
use volano_cpu::Cpu;
use volano_cuda::Cuda;
use volano_program::reference::{Reference, log_sum_exp};
use volano_program::{
    Capacity, Device, Given, Input, Kind, Output, PAGE_TOKENS, PageId, Program, Row, Sequence,
    SlotId, Step, TokenId,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [model, tokens, others @ ..] = arguments.as_slice() else {
        return Err("usage: divergence MODEL TOKENS [LOGITS...]".into());
    };
    let program = volano_models::build(&Checkpoint::open_path(model)?)?.program;
    let tokens = read(tokens, u32::from_le_bytes)?;
    let exact = logits(&Reference, &program, &tokens, Kind::Prompt)?;
    let report = |name: &str, logits: &[f32]| {
        println!("{:.2e}  {name}", divergence(&exact, logits, program.vocabulary()))
    };

    let gpu = Cuda::open(0).inspect_err(|error| eprintln!("no GPU: {error}")).ok();
    let cpu = Cpu::new(None);
    for device in gpu.iter().map(|gpu| gpu as &dyn Device).chain([&cpu as &dyn Device]) {
        for kind in [Kind::Prompt, Kind::Generated] {
            report(
                &format!("{}, {kind:?}", device.name()),
                &logits(device, &program, &tokens, kind)?,
            );
        }
    }
    for path in others {
        let logits = read(path, f32::from_le_bytes)?;
        if logits.len() != exact.len() {
            return Err(format!("{path} has {} logits, not {}", logits.len(), exact.len()).into());
        }
        report(path, &logits);
    }
    Ok(())
}

fn read<T>(path: &str, parse: fn([u8; 4]) -> T) -> Result<Vec<T>> {
    Ok(fs::read(path)?.as_chunks().0.iter().copied().map(parse).collect())
}

fn logits(
    device: &dyn Device,
    program: &Program,
    tokens: &[TokenId],
    kind: Kind,
) -> Result<Vec<f32>> {
    let (count, pages) = (tokens.len(), tokens.len().div_ceil(PAGE_TOKENS));
    let capacity = Capacity {
        slots: 1,
        pages,
        window_pages: pages,
        snapshots: 0,
        context: count,
        prompt_tokens: count,
        outputs: count,
        queued_steps: 1,
        experts: None,
    };
    let mut backend = device.load(program, &capacity, &|_| {})?;
    backend.admit(SlotId(0), &Sequence::default())?;
    let pages: Vec<_> = (0..pages as u32).map(PageId).collect();
    let window_pages = if program.window().is_some() { pages.clone() } else { Vec::new() };
    let given = Given {
        kind,
        position: 0,
        tokens: tokens.to_vec(),
        embeddings: Vec::new(),
        output: Output::Score(tokens.to_vec()),
    };
    backend.forward(&Step {
        rows: vec![Row {
            slot: SlotId(0),
            pages,
            window_pages,
            input: Input::Given(given),
            coordinates: Default::default(),
        }],
    })?;
    Ok(backend.logits()?)
}

/// The mean KL divergence over positions, in nats.
fn divergence(exact: &[f32], other: &[f32], vocabulary: usize) -> f64 {
    // The total is worked out again in f64, because the divergence can be below an f32's precision.
    let logprobs = |logits: &[f32]| -> Vec<f64> {
        let rough = f64::from(log_sum_exp(logits).unwrap_or(f32::NAN));
        let total =
            rough + logits.iter().map(|&logit| (f64::from(logit) - rough).exp()).sum::<f64>().ln();
        logits.iter().map(|&logit| f64::from(logit) - total).collect()
    };
    let positions = exact.chunks(vocabulary).zip(other.chunks(vocabulary));
    let sums = positions.map(|(p, q)| {
        logprobs(p).into_iter().zip(logprobs(q)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>()
    });
    sums.sum::<f64>() / (exact.len() / vocabulary) as f64
}
