//! A loaded program, and the pass through its ops.

use std::{
    mem,
    num::NonZeroUsize,
    ops::Range,
    time::{Duration, Instant},
};

use volano_program::{
    BackendError, Capacity, Noise, Op, Patches, Program, Progress, Sampling, TokenId, Traffic,
    Value,
    host::{Kernels, Span, Trails},
};

use crate::{
    attention::{Attend, Cache, Turns},
    delta_net::Recurrence,
    elementwise::{
        Values, adjust, gate, join_patches, mix, normalize_runs, permute, pixels, select,
    },
    experts::{Mixture, Scratch},
    heap::release_garbage,
    isa::Core,
    matrix::{BATCH, Layout, Store},
    memory::{Line, grown},
    pool::Pool,
    project::{first_reads, project},
    residual::{Infusion, blend, spread},
    routing::choose,
    sample,
    streamed::Streamed,
    tables::{self, embed, locate, ngrams, stand_in},
};

pub(crate) struct Loaded<C: Core> {
    c: C,
    program: Program,
    pool: Pool,
    store: Store<C>,
    streamed: Option<Streamed<C>>,
    /// For the layers that see everything, and for those with a window.
    caches: [Cache; 2],
    /// One for each op.
    states: Vec<State>,
    /// For each op, the [`first_reads`] of the next, if that is a projection.
    next_reads: Vec<Vec<Range<usize>>>,
    /// One for each value.
    buffers: Vec<Vec<f32>>,
    /// Projections share the inputs of the first.
    scratch: [Scratch; 2],
    /// For what attention has mixed and not yet merged.
    mixes: Vec<Line>,
    op_times: Vec<Duration>,
    /// The slots for which the last pass could not read some weights.
    unreadable: Vec<usize>,
}

/// What an op keeps for every slot and snapshot.
pub(crate) enum State {
    Nothing,
    DeltaNet(Recurrence),
    Infuse(Infusion),
    Ngrams(Trails<TokenId>),
}

impl State {
    fn new<C: Core>(op: &Op, holders: usize) -> Result<Self, BackendError> {
        Ok(match op {
            Op::DeltaNet(op) => Self::DeltaNet(Recurrence::new::<C>(op, holders)?),
            Op::Infuse(op) => Self::Infuse(Infusion::new(op)),
            Op::Ngrams(op) => Self::Ngrams(Trails::of_tokens(op)),
            _ => Self::Nothing,
        })
    }

    /// The most bytes that a slot or a snapshot takes.
    pub fn holder_bytes<C: Core>(op: &Op) -> usize {
        match op {
            Op::DeltaNet(op) => Recurrence::holder_bytes::<C>(op),
            Op::Infuse(op) => Infusion::new(op).shares.holder_bytes(),
            Op::Ngrams(op) => Trails::of_tokens(op).holder_bytes(),
            _ => 0,
        }
    }

    fn copy(&mut self, from: usize, to: usize) {
        match self {
            Self::Nothing => {}
            Self::DeltaNet(recurrence) => recurrence.copy(from, to),
            Self::Infuse(infusion) => infusion.shares.copy(from, to),
            Self::Ngrams(tokens) => tokens.copy(from, to),
        }
    }
}

impl<C: Core> Loaded<C> {
    pub fn new(
        c: C,
        threads: NonZeroUsize,
        program: &Program,
        capacity: &Capacity,
        progress: Progress<'_>,
    ) -> Result<Self, BackendError> {
        release_garbage();
        let mut pool = Pool::new(threads).map_err(|error| {
            BackendError::Device(format!("cannot start {threads} threads: {error}").into())
        })?;
        let holders = capacity.slots + capacity.snapshots;
        let states = program.ops().iter().map(|op| State::new::<C>(op, holders));
        let budget = capacity.experts;
        let store = Store::load(Layout::new(c, program, capacity), &mut pool, progress)?;
        let next_reads = (1..=program.ops().len()).map(|next| match program.ops().get(next) {
            Some(Op::Project(op)) => first_reads(&pool, &store, op),
            _ => Vec::new(),
        });
        Ok(Self {
            c,
            program: program.clone(),
            caches: [
                Cache::new(program, false, capacity.pages)?,
                Cache::new(program, true, capacity.window_pages)?,
            ],
            states: states.collect::<Result<_, _>>()?,
            next_reads: next_reads.collect(),
            store,
            streamed: budget
                .map(|budget| Streamed::new(c, program, budget, progress))
                .transpose()?,
            pool,
            buffers: vec![Vec::new(); program.widths().len()],
            scratch: Default::default(),
            mixes: Vec::new(),
            op_times: Vec::new(),
            unreadable: Vec::new(),
        })
    }
}

impl<C: Core> Kernels for Loaded<C> {
    fn forward(&mut self, spans: &[Span<'_>], logits: &mut Vec<f32>) -> Result<(), BackendError> {
        let Self {
            program,
            pool,
            store,
            streamed,
            caches,
            states,
            buffers,
            scratch,
            mixes,
            op_times,
            unreadable,
            ..
        } = self;
        let (c, widths) = (self.c, program.widths());
        let mut tokens: usize = spans.iter().map(|span| span.tokens.len()).sum();
        let (mut known_turns, no_patches) = (Vec::new(), Patches::default());
        let patches = spans.first().and_then(|span| span.patches).unwrap_or(&no_patches);
        op_times.clear();
        unreadable.clear();
        // The logits are computed in the caller's buffer.
        let result = (!program.is_tower()).then(|| program.logits().0);
        result.into_iter().for_each(|value| mem::swap(logits, &mut buffers[value]));
        for (index, (op, state)) in program.ops().iter().zip(states).enumerate() {
            let (start, value, pooling) = (Instant::now(), op.output().0, program.pooling(index));
            let mut buffer = mem::take(&mut buffers[value]);
            let values = Values { buffers, widths, tokens: tokens / pooling };
            if let Op::Select(_) = op {
                tokens = spans.iter().map(|span| span.outputs).sum();
            }
            pool.read_next(if tokens <= BATCH { &self.next_reads[index] } else { &[] });
            let output = grown(&mut buffer, tokens / pooling * widths[value]);
            match (op, state) {
                (Op::Project(op), _) => {
                    let inputs = &mut scratch[0].inputs;
                    project(c, pool, store, inputs, op, values.all(op.input), output);
                }
                (Op::Attention(op), _) => {
                    let turns = Turns::find(&mut known_turns, pool, &op.rotary, spans);
                    let (sheets, cache) = caches[usize::from(op.window.is_some())].open(index);
                    let (input, input_width) = (values.all(op.input), widths[op.input.0]);
                    Attend { c, op, sheets, turns, spans, input, input_width }
                        .run(pool, cache, mixes, output);
                }
                (Op::Experts(op), _) => {
                    let x = if op.input == op.output { &*output } else { values.all(op.input) };
                    let choices = choose(c, pool, op, values.all(op.scores));
                    let request = streamed.as_mut().and_then(|streamed| {
                        streamed.request(pool, store, &mut scratch[0].inputs, index, x, &choices[0])
                    });
                    let mixture = Mixture::new(c, pool, (store, request), scratch, op, x, choices);
                    let failed = mixture.run(pool, output);
                    let token = |&index| tables::tokens(spans).nth(index);
                    unreadable.extend(failed.iter().filter_map(token).map(|(span, _)| span.slot));
                }
                (Op::DeltaNet(op), State::DeltaNet(state)) => {
                    state.run(c, pool, op, spans, values.all(op.input), output);
                }
                (Op::Infuse(op), State::Infuse(state)) => state.run(c, op, spans, values, output),
                (Op::Ngrams(op), State::Ngrams(state)) => {
                    unreadable.extend(ngrams(pool, op, state, spans, output));
                }
                (Op::DeltaNet(_) | Op::Infuse(_) | Op::Ngrams(_), _) => {
                    unreachable!("each op has its own kind of state")
                }
                (Op::Embed(op), _) => unreadable.extend(embed(op, spans, index == 0, output)),
                (Op::StandIn(op), _) => stand_in(op, spans, widths[value], output),
                (Op::Mix(op), _) => mix(c, pool, op, values, output),
                (Op::Gate(op), _) => gate(c, pool, op, values, output),
                (Op::Permute(op), _) => permute(c, pool, op, values, output),
                (Op::Normalize(op), _) => normalize_runs(c, pool, op, values, output),
                (Op::Adjust(op), _) => adjust(c, pool, op, values, output),
                (Op::Blend(op), _) => blend(c, pool, op, values, output),
                (Op::Spread(op), _) => spread(c, pool, op, values, output),
                (Op::Select(op), _) => select(spans, widths[value], values.all(op.input), output),
                (Op::Pixels(op), _) => pixels(op, patches, output),
                (Op::Locate(op), _) => locate(pool, op, patches, output)?,
                (Op::Pool(op), _) => join_patches(c, pool, op, values, output),
            }
            buffers[value] = buffer;
            op_times.push(start.elapsed());
        }
        result.into_iter().for_each(|value| mem::swap(logits, &mut buffers[value]));
        logits.truncate(tokens * program.vocabulary());
        Ok(())
    }

    fn unreadable(&self) -> &[usize] {
        &self.unreadable
    }

    fn traffic(&self) -> Traffic {
        self.streamed.as_ref().map(Streamed::traffic).unwrap_or_default()
    }

    fn vectors(&self, value: Value) -> Vec<&[f32]> {
        self.buffers[value.0].chunks_exact(self.program.widths()[value.0]).collect()
    }

    fn op_times(&self) -> &[Duration] {
        &self.op_times
    }

    fn copy_state(&mut self, from: usize, to: usize) {
        self.states.iter_mut().for_each(|state| state.copy(from, to));
    }

    fn log_sum_exp(&mut self, logits: &[f32]) -> Option<f32> {
        sample::log_sum_exp(self.c, &mut self.pool, logits)
    }

    fn draw(&mut self, scores: &mut [f32], sampling: &Sampling, noise: Noise) -> Option<TokenId> {
        sample::draw(self.c, &mut self.pool, scores, sampling, noise)
    }
}
