//! Times a step that checks each number of drafts, against a plain step of decoding.
//!
//! `cargo run --release --example draft_cost -- cpu|cuda MODEL [FORMAT]`
//!
//! With a format, such as `q4_k`, MODEL is a config and the weights are random. So are the drafts,
//! which therefore choose experts of their own and are all but never accepted.

use std::{env, error::Error, iter::repeat_with, time::Instant};

use volano::{DeviceChoice, Model, Speculation};
use volano_program::{
    Backend, Capacity, Device, Given, Input, Kind, MAX_DRAFTS, Output, PAGE_TOKENS, PageId, Row,
    Sequence, SlotId, Step,
};

const PROMPT: usize = 256;
const STEPS: usize = 48;
const REPEATS: usize = 5;

const PAGES: usize = (PROMPT + STEPS * (MAX_DRAFTS + 1)).div_ceil(PAGE_TOKENS);
const CAPACITY: Capacity = Capacity {
    slots: 1,
    pages: PAGES,
    window_pages: PAGES,
    snapshots: 0,
    context: PAGES * PAGE_TOKENS,
    prompt_tokens: PROMPT,
    outputs: MAX_DRAFTS + 1,
    queued_steps: 3,
    experts: None,
};

type Outcome<T> = Result<T, Box<dyn Error>>;

fn main() -> Outcome<()> {
    let mut arguments = env::args().skip(1);
    let device: Box<dyn Device> = match arguments.next().as_deref() {
        Some("cpu") => Box::new(volano_cpu::Cpu::new(None)),
        Some("cuda") => Box::new(volano_cuda::Cuda::open(0)?),
        _ => return Err("the first argument is cpu or cuda".into()),
    };
    let builder = Model::builder(arguments.next().ok_or("the second argument is a model")?);
    let builder = builder.device(DeviceChoice::Cpu).speculate(Speculation::Off);
    let model = match arguments.next() {
        Some(format) => builder.open_random(Some(format.parse()?))?,
        None => builder.open()?,
    };
    let program = model.program();
    let backend = &mut *device.load(program, &CAPACITY, &|_| {})?;

    let mut best = [f64::INFINITY; MAX_DRAFTS + 1];
    for _ in 0..REPEATS {
        for (drafts, best) in best.iter_mut().enumerate() {
            *best = best.min(seconds_a_step(backend, program, drafts)?);
        }
    }
    for (tokens, seconds) in (1..).zip(best) {
        println!("{tokens} tokens: {:.3} ms, {:.2} plain steps", 1e3 * seconds, seconds / best[0]);
    }
    Ok(())
}

fn seconds_a_step(
    backend: &mut dyn Backend,
    program: &volano::Program,
    drafts: usize,
) -> Outcome<f64> {
    let random = || fastrand::u32(..program.vocabulary().min(program.token_ids()) as u32);
    let submit = |backend: &mut dyn Backend, input| {
        let pages: Vec<_> = (0..PAGES as u32).map(PageId).collect();
        let window_pages = program.window().map_or(Vec::new(), |_| pages.clone());
        backend.forward(&Step {
            rows: vec![Row {
                slot: SlotId(0),
                pages,
                window_pages,
                input,
                coordinates: Default::default(),
            }],
        })?;
        backend.sample(&[])
    };
    backend.admit(SlotId(0), &Sequence { budget: u32::MAX, ..Sequence::default() })?;
    let (tokens, output) = (repeat_with(random).take(PROMPT).collect(), Output::Sample);
    let prompt = Given { kind: Kind::Prompt, position: 0, tokens, embeddings: Vec::new(), output };
    submit(backend, Input::Given(prompt))?;
    backend.receive()?.remove(0)?;

    let (start, ahead) = (Instant::now(), CAPACITY.queued_steps - 1);
    for step in 0..STEPS + ahead {
        if step < STEPS {
            submit(backend, Input::Fed { drafts: repeat_with(random).take(drafts).collect() })?;
        }
        if step >= ahead {
            backend.receive()?.remove(0)?;
        }
    }
    Ok(start.elapsed().as_secs_f64() / STEPS as f64)
}
