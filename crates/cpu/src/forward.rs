//! A loaded program, and the pass through its ops.

use std::{
    mem,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use volano_program::{
    BackendError, Capacity, LoadProgress, Noise, Op, Program, Sampling, TokenId, Value,
    host::{Kernels, Span},
};

use crate::{
    attention::{Attend, Cache, Turns},
    delta_net::Recurrence,
    elementwise::{Values, embed, gate, mix, permute, select},
    experts::{Mixture, Scratch},
    isa::Core,
    matrix::{Layout, Store},
    memory::grown,
    pool::Pool,
    project::project,
    sample,
};

pub(crate) struct Loaded<C: Core> {
    c: C,
    program: Program,
    pool: Pool,
    store: Store<C>,
    /// For the layers that see everything, and for those with a window.
    caches: [Cache; 2],
    /// One for each DeltaNet op.
    recurrences: Vec<Recurrence>,
    /// One for each value.
    buffers: Vec<Vec<f32>>,
    /// Projections share the inputs of the first.
    scratch: [Scratch; 2],
    op_times: Vec<Duration>,
}

impl<C: Core> Loaded<C> {
    pub fn new(
        c: C,
        threads: NonZeroUsize,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Self, BackendError> {
        let mut pool = Pool::new(threads).map_err(|error| {
            BackendError::Device(format!("cannot start {threads} threads: {error}").into())
        })?;
        let holders = capacity.slots + capacity.snapshots;
        let recurrences = program.ops().iter().filter_map(|op| match op {
            Op::DeltaNet(op) => Some(Recurrence::new::<C>(op, holders)),
            _ => None,
        });
        Ok(Self {
            c,
            program: program.clone(),
            caches: [
                Cache::new(program, false, capacity.pages)?,
                Cache::new(program, true, capacity.window_pages)?,
            ],
            recurrences: recurrences.collect::<Result<_, _>>()?,
            store: Store::load(Layout::new(c, program), &mut pool, progress)?,
            pool,
            buffers: vec![Vec::new(); program.widths().len()],
            scratch: Default::default(),
            op_times: Vec::new(),
        })
    }
}

impl<C: Core> Kernels for Loaded<C> {
    fn forward(&mut self, spans: &[Span<'_>], logits: &mut Vec<f32>) -> Result<(), BackendError> {
        let Self { program, pool, store, caches, recurrences, buffers, scratch, op_times, .. } =
            self;
        let (c, widths) = (self.c, program.widths());
        let mut tokens: usize = spans.iter().map(|span| span.tokens.len()).sum();
        let (mut known_turns, mut layer) = (Vec::new(), 0);
        op_times.clear();
        // The logits are computed in the caller's buffer.
        mem::swap(logits, &mut buffers[program.logits().0]);
        for (index, op) in program.ops().iter().enumerate() {
            let (start, value) = (Instant::now(), op.output().0);
            let mut buffer = mem::take(&mut buffers[value]);
            let values = Values { buffers, widths, tokens };
            if let Op::Select(_) = op {
                tokens = spans.iter().map(|span| span.outputs).sum();
            }
            let output = grown(&mut buffer, tokens * widths[value]);
            match op {
                Op::Embed(op) => embed(op, spans, index == 0, output)?,
                Op::Project(op) => {
                    let inputs = &mut scratch[0].inputs;
                    project(c, pool, store, inputs, op, values.all(op.input), output);
                }
                Op::Attention(op) => {
                    let turns = Turns::find(&mut known_turns, pool, &op.rotary, spans);
                    let (sheets, cache) = caches[usize::from(op.window.is_some())].open(index);
                    let input = values.all(op.input);
                    Attend { c, op, sheets, turns, spans, input }.run(pool, cache, output);
                }
                Op::DeltaNet(op) => {
                    recurrences[layer].run(c, pool, op, spans, values.all(op.input), output);
                    layer += 1;
                }
                Op::Experts(op) => {
                    let x = if op.input == op.output { &*output } else { values.all(op.input) };
                    let scores = values.all(op.scores);
                    Mixture::new(c, pool, store, scratch, op, x, scores).run(pool, output);
                }
                Op::Mix(op) => mix(c, pool, op, values, output),
                Op::Gate(op) => gate(c, pool, op, values, output),
                Op::Permute(op) => permute(pool, op, values, output),
                Op::Select(op) => select(spans, widths[value], values.all(op.input), output),
                other => {
                    let (device, reason) = ("cpu".to_owned(), "it has no kernel".to_owned());
                    return Err(BackendError::Unsupported { device, op: other.name(), reason });
                }
            }
            buffers[value] = buffer;
            op_times.push(start.elapsed());
        }
        mem::swap(logits, &mut buffers[program.logits().0]);
        logits.truncate(tokens * program.vocabulary());
        Ok(())
    }

    fn vectors(&self, value: Value) -> Vec<&[f32]> {
        self.buffers[value.0].chunks_exact(self.program.widths()[value.0]).collect()
    }

    fn op_times(&self) -> &[Duration] {
        &self.op_times
    }

    fn copy_state(&mut self, from: usize, to: usize) {
        self.recurrences.iter_mut().for_each(|recurrence| recurrence.copy(from, to));
    }

    fn log_sum_exp(&mut self, logits: &[f32]) -> Option<f32> {
        sample::log_sum_exp(self.c, &mut self.pool, logits)
    }

    fn draw(&mut self, scores: &mut [f32], sampling: &Sampling, noise: Noise) -> Option<TokenId> {
        sample::draw(self.c, &mut self.pool, scores, sampling, noise)
    }
}
