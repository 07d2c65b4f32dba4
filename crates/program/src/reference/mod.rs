//! What every op means, in plain and slow f32. Back ends are tested against this one.

mod attention;
mod project;
mod sample;

use crate::host::{HostBackend, Kernels, Span};
use crate::{
    Backend, BackendError, Capacity, Device, Embed, Footprint, LoadProgress, Noise, Norm, Op,
    PAGE_TOKENS, Program, Sampling, TokenId, WeightError,
};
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
            context: 1 << 16,
            prompt_tokens: 256,
            outputs: 256,
            queued_steps: 2,
        }
    }

    fn footprint(&self, program: &Program, _: &Capacity) -> Result<Footprint, BackendError> {
        let cached = program.ops().iter().map(|op| match op {
            Op::Attention(op) => 2 * op.kv_heads * op.head_width,
            _ => 0,
        });
        let page = (cached.sum::<usize>() * PAGE_TOKENS * size_of::<f32>()) as u64;
        Ok(Footprint { page, launches: program.ops().len(), ..Footprint::default() })
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        _: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Box<dyn Backend>, BackendError> {
        let caches = program.ops().iter().map(|_| attention::Cache::new()).collect();
        let interpreter = Interpreter { program: program.clone(), caches };
        Ok(Box::new(HostBackend::new(interpreter, program, capacity)))
    }
}

struct Interpreter {
    program: Program,
    /// One for each op.
    caches: Vec<attention::Cache>,
}

impl Kernels for Interpreter {
    fn forward(&mut self, spans: &[Span<'_>], logits: &mut Vec<f32>) -> Result<(), BackendError> {
        let mut values = vec![Vectors::new(); self.program.widths().len()];
        for (op, cache) in self.program.ops().iter().zip(&mut self.caches) {
            values[op.output().0] = match op {
                Op::Embed(op) => embed(op, spans)?,
                Op::Project(op) => project::project(op, &values[op.input.0], &values[op.output.0])?,
                Op::Attention(op) => attention::attend(op, spans, &values[op.input.0], cache),
                Op::Select(op) => select(spans, &values[op.input.0]),
            };
        }
        *logits = values[self.program.logits().0].concat();
        Ok(())
    }

    fn log_sum_exp(&mut self, logits: &[f32]) -> Option<f32> {
        log_sum_exp(logits)
    }

    fn draw(&mut self, scores: &mut [f32], sampling: &Sampling, noise: Noise) -> Option<TokenId> {
        draw(scores, sampling, noise)
    }
}

fn embed(op: &Embed, spans: &[Span<'_>]) -> Result<Vectors, WeightError> {
    let mut vectors = Vectors::new();
    for span in spans {
        let first = vectors.len();
        for &token in &span.tokens {
            vectors.push(op.table.decode(token as usize..token as usize + 1)?);
        }
        for embedding in span.embeddings {
            for (index, vector) in embedding.vectors.chunks(op.table.columns).enumerate() {
                vectors[first + embedding.start + index] = vector.to_vec();
            }
        }
    }
    Ok(vectors)
}

fn select(spans: &[Span<'_>], input: &Vectors) -> Vectors {
    let mut end = 0;
    let wanted = spans.iter().flat_map(|span| {
        end += span.tokens.len();
        &input[end - span.outputs..end]
    });
    wanted.cloned().collect()
}

fn normalized(norm: Option<&Norm>, x: &[f32]) -> Vec<f32> {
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
