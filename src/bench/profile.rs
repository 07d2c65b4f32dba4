//! What each kind of op took in a step, beside the least work that it has to do.

use std::{collections::HashMap, iter::Sum, time::Duration};

use volano_program::{
    Attention, Encoding, Experts, Grouped, Indexer, Input, Matrix, Offset, Op, Program, Scale,
    Step, Timing,
};

/// Of an activation, a logit, or an element of recurrent state.
const VALUE_BYTES: f64 = 4.0;
/// Of an element of a cached key or value.
const CACHE_BYTES: f64 = 2.0;

/// The last step of a stage.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// The sequences in the step.
    pub sequences: usize,
    /// Their tokens in it, together.
    pub tokens: usize,
    /// In the program's order. There are none if the device has no timers.
    pub ops: Vec<OpProfile>,
}

/// All the ops of one description.
#[derive(Clone, Debug, PartialEq)]
pub struct OpProfile {
    /// The description.
    pub name: String,
    /// How many there are.
    pub count: usize,
    /// What they took.
    pub time: Duration,
    /// What they have to do.
    pub work: Work,
}

/// It follows from the shapes alone, so a kernel that does more seems slower.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Weights, cache, state and activations, each read or written once.
    pub bytes: f64,
    /// Two for each multiply-add of a product.
    pub flops: f64,
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let add = |a: Self, b: Self| Self { bytes: a.bytes + b.bytes, flops: a.flops + b.flops };
        parts.fold(Self::default(), add)
    }
}

/// One sequence's positions in a step.
struct Span {
    start: usize,
    tokens: usize,
}

impl Profile {
    /// The device keeps the position of rows that it feeds itself, so the caller gives it.
    pub(super) fn new(program: &Program, step: &Step, fed_at: usize, timings: Vec<Timing>) -> Self {
        let inputs = || step.rows.iter().map(|row| &row.input);
        let span = |input: &Input| Span {
            start: if let Input::Given(given) = input { given.position as usize } else { fed_at },
            tokens: input.positions(),
        };
        let spans: Vec<_> = inputs().map(span).collect();
        let (tokens, outputs) =
            (inputs().map(Input::positions).sum(), inputs().map(Input::outputs).sum());

        let mut works = HashMap::<String, Vec<Work>>::new();
        let mut seen = tokens;
        for op in program.ops() {
            if let Op::Select(_) = op {
                seen = outputs;
            }
            works.entry(op.to_string()).or_default().push(work(program, op, &spans, seen as f64));
        }
        let logits = (outputs * program.vocabulary()) as f64;
        works.insert("sample".to_owned(), vec![Work { bytes: logits * VALUE_BYTES, flops: 0.0 }]);

        let describe = |Timing { name, time }| {
            let works = works.remove(&name).unwrap_or_default();
            OpProfile { name, time, count: works.len(), work: works.into_iter().sum() }
        };
        Self { sequences: spans.len(), tokens, ops: timings.into_iter().map(describe).collect() }
    }
}

fn work(program: &Program, op: &Op, spans: &[Span], tokens: f64) -> Work {
    let own = match op {
        Op::Embed(op) => Work { bytes: tokens * row_bytes(&op.table), flops: 0.0 },
        Op::Ngrams(op) => {
            Work { bytes: tokens * op.heads.len() as f64 * row_bytes(&op.table), flops: 0.0 }
        }
        Op::Spread(op) => with_floats(op.weights.len(), tokens),
        Op::Infuse(op) => with_floats(op.convolution.len(), tokens),
        Op::Project(_) => products(op.matrices(), tokens.min(1.0), tokens),
        Op::Experts(op) => experts(op, tokens),
        Op::Attention(op) => spans.iter().map(|span| attention(op, span)).sum(),
        Op::DeltaNet(op) => {
            // A token recalls from the state, adds to it, and recalls again.
            let state = (op.value_heads * op.key_width * op.value_width) as f64;
            let bytes = 2.0 * state * VALUE_BYTES * spans.len() as f64;
            Work { bytes, flops: tokens * 2.0 * (3.0 * state + op.convolution.len() as f64) }
        }
        _ => Work::default(),
    };
    let values = op.reads().into_iter().chain([op.output()]);
    let elements: usize = values.map(|value| program.widths()[value.0]).sum();
    Work { bytes: own.bytes + tokens * elements as f64 * VALUE_BYTES, ..own }
}

/// Multiplies each token by `count` weights that are plain floats.
fn with_floats(count: usize, tokens: f64) -> Work {
    Work { bytes: count as f64 * VALUE_BYTES, flops: 2.0 * tokens * count as f64 }
}

/// Reads a share of each matrix, and multiplies by each weight `uses` times on average.
fn products<'a>(matrices: impl IntoIterator<Item = &'a Matrix>, share: f64, uses: f64) -> Work {
    let product = |matrix: &Matrix| Work {
        bytes: share * matrix.rows as f64 * row_bytes(matrix),
        flops: 2.0 * uses * (matrix.rows * matrix.columns) as f64,
    };
    matrices.into_iter().map(product).sum()
}

/// The host does not see the routing, so this takes each token to choose evenly and by itself.
fn experts(op: &Experts, tokens: f64) -> Work {
    let chance = op.routing.chosen as f64 / op.routing.experts as f64;
    let routed = op.routed.parts().map(|part| &part.matrix);
    let shared = op.shared.iter().flat_map(|shared| shared.parts()).map(|part| &part.matrix);
    let touched = 1.0 - (1.0 - chance).powf(tokens);
    [products(routed, touched, tokens * chance), products(shared, 1.0, tokens)].into_iter().sum()
}

fn attention(op: &Attention, &Span { start, tokens }: &Span) -> Work {
    let seen = |position: usize| match &op.indexer {
        Some(Indexer { block, kept, .. }) => {
            (position + 1).min(kept * block + (position + 1) % block)
        }
        None => (position + 1).min(op.window.unwrap_or(usize::MAX)),
    };
    let pairs: usize = (start..start + tokens).map(seen).sum();
    let positions = seen(start) + tokens - 1;
    let attending = Work {
        bytes: (2 * positions * op.kv_heads * op.head_width) as f64 * CACHE_BYTES,
        flops: 4.0 * pairs as f64 * (op.heads * op.head_width) as f64,
    };
    let picking = op.indexer.iter().map(|&Indexer { heads, width, block, .. }| {
        let scored: usize = (start..start + tokens).map(|position| (position + 1) / block).sum();
        let bytes = ((start + tokens) / block * width) as f64 * CACHE_BYTES;
        Work { bytes, flops: 2.0 * (scored * heads * width) as f64 }
    });
    picking.chain([attending]).sum()
}

/// With every field packed as tightly as files pack it.
fn row_bytes(matrix: &Matrix) -> f64 {
    let grouped @ Grouped { code, group, scale, offset } = match matrix.encoding {
        Encoding::Float(float) => return (matrix.columns * float.bytes()) as f64,
        Encoding::Grouped(grouped) => grouped,
    };
    let bits = usize::from(code.bits());
    let (float_bits, group_bits) = match (scale, bits) {
        (Scale::Float(float), _) => (8 * float.bytes(), 0),
        (Scale::TwoLevel, 2) => (16, 4),
        (Scale::TwoLevel, ..6) => (16, 6),
        (Scale::TwoLevel, _) => (16, 8),
        (Scale::Fp8 | Scale::PowerOfTwo, _) => (0, 8),
    };
    let groups = matrix.columns / group;
    let scales = grouped.scales_in_row(matrix.columns) * float_bits + groups * group_bits;
    let offsets = match offset {
        Offset::None => 0,
        Offset::LikeScale => scales,
        Offset::ZeroPoint => groups * bits,
    };
    (matrix.columns * bits + scales + offsets) as f64 / 8.0
}

#[cfg(test)]
mod tests {
    use volano_checkpoint::Checkpoint;
    use volano_program::{Rotary, Value};

    use super::*;

    #[test]
    fn rows_have_the_size_that_files_give_them() {
        let config = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/llama");
        let sizes = [("q2_k", 84), ("q3_k", 110), ("q4_k", 144), ("q6_k", 210), ("iq4_xs", 136)];
        let others = [("q8_0", 272), ("mxfp4", 136), ("nvfp4", 144), ("awq", 133), ("f16", 512)];
        for (format, bytes) in sizes.into_iter().chain(others) {
            let random = Checkpoint::open_random(config, format.parse().ok()).unwrap();
            assert_eq!(
                row_bytes(&random.matrix("w", 1, 256).unwrap()),
                f64::from(bytes),
                "{format}"
            );
        }
    }

    #[test]
    fn attention_counts_what_its_window_sees() {
        let rotary = Rotary::new([].into());
        let op =
            Attention { window: Some(4), ..Attention::new(Value(0), Value(1), 2, 1, 8, rotary) };
        // Positions 2, 3 and 4 see 3, 4 and 4 of the first five.
        let work = attention(&op, &Span { start: 2, tokens: 3 });
        assert_eq!(work, Work { bytes: 5.0 * 32.0, flops: 11.0 * 64.0 });
    }
}
