//! A loaded program, and the pass through its ops.

use std::{mem, num::NonZeroUsize};

use half::f16;
use memmap2::MmapMut;
use volano_program::{
    BackendError, Capacity, Embed, EncodedRows, Footprint, LoadProgress, Noise, Op, Program,
    Sampling, TokenId, WeightError,
    host::{Kernels, Span},
};

use crate::{
    attention::{Attend, Sheets, Turns},
    isa::Core,
    matrix::{Inputs, Layout, Store},
    memory::reserve,
    pool::Pool,
    project::project,
    sample,
};

pub(crate) struct Loaded<C> {
    c: C,
    program: Program,
    pool: Pool,
    store: Store<C>,
    cache: MmapMut,
    /// One for each attention op.
    sheets: Vec<Sheets>,
    /// Each grows to the most tokens that it has held.
    values: Vec<Vec<f32>>,
    inputs: Inputs,
}

impl<C: Core> Loaded<C> {
    pub fn footprint(
        c: C,
        program: &Program,
        capacity: &Capacity,
    ) -> Result<Footprint, BackendError> {
        let mut tokens = capacity.prompt_tokens + capacity.outputs;
        let (mut values, mut inputs, mut launches) = (vec![0; program.widths().len()], 0, 0);
        for op in program.ops() {
            check_support(op)?;
            match op {
                Op::Select(_) => tokens = capacity.outputs,
                Op::Attention(_) => launches += 2,
                Op::Project(op) => {
                    inputs = inputs.max(tokens * Inputs::token_bytes(program.widths()[op.input.0]));
                    launches += 1;
                }
                _ => {}
            }
            let value = op.output().0;
            values[value] = values[value].max(tokens * program.widths()[value] * size_of::<f32>());
        }
        Ok(Footprint {
            weights: Layout::new(c, program)?.bytes as u64,
            scratch: (values.iter().sum::<usize>() + inputs) as u64,
            page: (Sheets::plan(program).1 * size_of::<f16>()) as u64,
            launches,
            ..Footprint::default()
        })
    }

    pub fn new(
        c: C,
        threads: NonZeroUsize,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Self, BackendError> {
        program.ops().iter().try_for_each(check_support)?;
        let mut pool = Pool::new(threads).map_err(|error| {
            BackendError::Device(format!("cannot start {threads} threads: {error}").into())
        })?;
        let (sheets, page) = Sheets::plan(program);
        Ok(Self {
            c,
            program: program.clone(),
            cache: reserve(capacity.pages.saturating_mul(page * size_of::<f16>()))?,
            store: Store::load(Layout::new(c, program)?, &mut pool, progress)?,
            pool,
            sheets,
            values: vec![Vec::new(); program.widths().len()],
            inputs: Inputs::default(),
        })
    }
}

impl<C: Core> Kernels for Loaded<C> {
    fn forward(&mut self, spans: &[Span<'_>], logits: &mut Vec<f32>) -> Result<(), BackendError> {
        let Self { c, program, pool, store, cache, sheets, values, inputs } = self;
        let widths = program.widths();
        let mut tokens: usize = spans.iter().map(|span| span.tokens.len()).sum();
        let (mut known_turns, mut layer) = (Vec::new(), 0);
        // The logits are computed in the caller's buffer.
        mem::swap(logits, &mut values[program.logits().0]);
        for op in program.ops() {
            let value = op.output().0;
            let mut buffer = mem::take(&mut values[value]);
            let input =
                op.reads().first().map_or(&[][..], |v| &values[v.0][..tokens * widths[v.0]]);
            if let Op::Select(_) = op {
                tokens = spans.iter().map(|span| span.outputs).sum();
            }
            buffer.resize(buffer.len().max(tokens * widths[value]), 0.0);
            let output = &mut buffer[..tokens * widths[value]];
            match op {
                Op::Embed(op) => embed(op, spans, output)?,
                Op::Project(op) => project(*c, pool, store, inputs, op, input, output),
                Op::Attention(op) => {
                    let turns = Turns::find(&mut known_turns, pool, &op.rotary, spans);
                    let attend = Attend { c: *c, op, sheets: sheets[layer], turns, spans, input };
                    attend.run(pool, bytemuck::cast_slice_mut(cache), output);
                    layer += 1;
                }
                Op::Select(_) => select(spans, widths[value], input, output),
                _ => check_support(op)?,
            }
            values[value] = buffer;
        }
        mem::swap(logits, &mut values[program.logits().0]);
        logits.truncate(tokens * program.vocabulary());
        Ok(())
    }

    fn copy_state(&mut self, _: usize, _: usize) {}

    fn log_sum_exp(&mut self, logits: &[f32]) -> Option<f32> {
        self.c.run(
            #[inline(always)]
            || sample::log_sum_exp(self.c, logits),
        )
    }

    fn draw(&mut self, scores: &mut [f32], sampling: &Sampling, noise: Noise) -> Option<TokenId> {
        self.c.run(
            #[inline(always)]
            || sample::draw(self.c, scores, sampling, noise),
        )
    }
}

fn check_support(op: &Op) -> Result<(), BackendError> {
    use volano_program::{Activation, Keys, Weights};
    let supported = match op {
        Op::Embed(op) => op.scale == 1.0,
        Op::Project(op) => {
            op.cap.is_none()
                && matches!(
                    op.weights,
                    Weights::Stacked(_) | Weights::Gated { activation: Activation::Silu, .. }
                )
        }
        Op::Attention(op) => {
            op.keys == Keys::Own
                && op.value_norm.is_none()
                && op.sinks.is_none()
                && !op.gated
                && op.window.is_none()
        }
        Op::Select(_) => true,
        _ => false,
    };
    let reason = format!("it has no kernel for {op}");
    supported.then_some(()).ok_or(BackendError::Unsupported {
        device: "cpu".to_owned(),
        op: op.name(),
        reason,
    })
}

fn embed(op: &Embed, spans: &[Span<'_>], mut output: &mut [f32]) -> Result<(), WeightError> {
    let (width, mut row) = (op.table.columns, EncodedRows::default());
    for span in spans {
        let vectors;
        (vectors, output) = output.split_at_mut(span.tokens.len() * width);
        for (&token, vector) in span.tokens.iter().zip(vectors.chunks_mut(width)) {
            op.table.read(token as usize..token as usize + 1, &mut row)?;
            row.decode(op.table.encoding, vector);
        }
        for given in span.embeddings {
            vectors[given.start * width..][..given.vectors.len()].copy_from_slice(&given.vectors);
        }
    }
    Ok(())
}

fn select(spans: &[Span<'_>], width: usize, input: &[f32], output: &mut [f32]) {
    let (mut end, mut filled) = (0, 0);
    for span in spans {
        let count = span.outputs * width;
        end += span.tokens.len() * width;
        output[filled..filled + count].copy_from_slice(&input[end - count..end]);
        filled += count;
    }
}
