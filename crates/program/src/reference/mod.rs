//! What every op means, in plain and slow f32. Back ends are tested against this one.

mod attention;
mod delta_net;
mod elementwise;
mod experts;
mod project;
mod sample;

use std::collections::HashMap;

use crate::host::{self, HostBackend, Kernels, Span};
use crate::{
    Activation, Backend, BackendError, Capacity, Device, Footprint, Keys, LoadProgress, Noise,
    Norm, Op, PAGE_TOKENS, Program, Sampling, TokenId, Value,
};
pub use experts::route;
pub use sample::{draw, log_sum_exp};

/// One vector for each token.
type Vectors = Vec<Vec<f32>>;

/// The device that runs the definitions. It reads weights from their source on every step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

impl Device for Reference {
    fn name(&self) -> String {
        "reference".to_owned()
    }

    fn free_memory(&self) -> Result<u64, BackendError> {
        Ok(u64::MAX)
    }

    fn preferred_capacity(&self) -> Capacity {
        Capacity {
            slots: 16,
            pages: 1024,
            window_pages: 1024,
            snapshots: 16,
            context: 1 << 16,
            prompt_tokens: 256,
            outputs: 256,
            queued_steps: 2,
        }
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> Result<Footprint, BackendError> {
        Ok(host::footprint(program, capacity, footprint))
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        _: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Box<dyn Backend>, BackendError> {
        let interpreter = |program: &Program, _: &Capacity| {
            let (caches, states) = program.ops().iter().map(|_| Default::default()).collect();
            Ok(Interpreter { program: program.clone(), caches, states, values: Vec::new() })
        };
        Ok(Box::new(HostBackend::load(program, capacity, interpreter)?))
    }
}

fn footprint(program: &Program, capacity: &Capacity) -> Footprint {
    let mut footprint = Footprint { launches: program.ops().len(), ..Footprint::default() };
    for op in program.ops() {
        let (bytes, floats) = match op {
            Op::Attention(op) if op.has_cache() => {
                let pool = if op.window.is_some() {
                    &mut footprint.window_page
                } else {
                    &mut footprint.page
                };
                (pool, 2 * op.kv_heads * op.head_width * PAGE_TOKENS)
            }
            Op::DeltaNet(op) => {
                (&mut footprint.snapshot, op.value_heads * op.value_width * op.key_width)
            }
            _ => continue,
        };
        *bytes += (floats * size_of::<f32>()) as u64;
    }
    Footprint { scratch: capacity.slots as u64 * footprint.snapshot, ..footprint }
}

struct Interpreter {
    program: Program,
    /// One for each op.
    caches: Vec<attention::Cache>,
    /// For each op, by slot or snapshot.
    states: Vec<HashMap<usize, delta_net::States>>,
    /// Those of the last forward pass.
    values: Vec<Vectors>,
}

impl Kernels for Interpreter {
    fn forward(&mut self, spans: &[Span<'_>], logits: &mut Vec<f32>) -> Result<(), BackendError> {
        let mut values = vec![Vectors::new(); self.program.widths().len()];
        for (index, op) in self.program.ops().iter().enumerate() {
            let mut result = match op {
                Op::Embed(op) => elementwise::embed(op, spans, index == 0)?,
                Op::Project(op) => project::project(op, &values[op.input.0])?,
                Op::Attention(op) => {
                    let owner = if let Keys::SharedWith(owner) = op.keys { owner } else { index };
                    attention::attend(op, spans, &values[op.input.0], &mut self.caches[owner])
                }
                Op::DeltaNet(op) => {
                    delta_net::recur(op, spans, &values[op.input.0], &mut self.states[index])
                }
                Op::Experts(op) => experts::mixture(op, &values[op.input.0], &values[op.scores.0])?,
                Op::Mix(op) => elementwise::mix(op, &values),
                Op::Gate(op) => elementwise::gate(op, &values, self.program.widths()[op.output.0]),
                Op::Permute(op) => elementwise::permute(op, &values[op.input.0]),
                Op::Select(op) => elementwise::select(spans, &values[op.input.0]),
            };
            let output = &mut values[op.output().0];
            if op.accumulates() {
                result
                    .iter_mut()
                    .flatten()
                    .zip(output.iter().flatten())
                    .for_each(|(y, old)| *y += old);
            }
            *output = result;
        }
        *logits = values[self.program.logits().0].concat();
        self.values = values;
        Ok(())
    }

    fn vectors(&self, value: Value) -> Vec<&[f32]> {
        self.values[value.0].iter().map(Vec::as_slice).collect()
    }

    fn copy_state(&mut self, from: usize, to: usize) {
        for states in &mut self.states {
            states.insert(to, states.get(&from).cloned().unwrap_or_default());
        }
    }

    fn log_sum_exp(&mut self, logits: &[f32]) -> Option<f32> {
        log_sum_exp(logits)
    }

    fn draw(&mut self, scores: &mut [f32], sampling: &Sampling, noise: Noise) -> Option<TokenId> {
        draw(scores, sampling, noise)
    }
}

fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

fn gated(activation: Activation, gate: &[f32], up: &[f32]) -> Vec<f32> {
    gate.iter().zip(up).map(|(&gate, &up)| activation.apply(gate, up)).collect()
}

pub(crate) fn normalized(norm: Option<&Norm>, x: &[f32]) -> Vec<f32> {
    let Some(norm) = norm else { return x.to_vec() };
    let root = (dot(x, x) / x.len() as f32 + norm.epsilon).sqrt();
    x.iter().zip(&norm.weight).map(|(x, weight)| x / root * weight).collect()
}

/// Eight running sums, so that the compiler may use vectors and real models stay within reach.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let sums = a
        .iter()
        .zip(b)
        .fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i]));
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
