//! Runs one program on a device and on the reference, in batches of many shapes.

use std::fmt;

use volano_program::{
    Device, Embedding, Given,
    Kind::{self, Generated, Prompt},
    Op, Output, Program,
    reference::Reference,
};

use crate::{
    report::{Checked, Report, ensure},
    rig::{CAPACITY, Rig, endless, given},
    seeded::Seeded,
};

/// A program, and the inputs to try it on.
pub struct Case {
    pub program: Program,
    /// The sizes of input vectors, taken in turn.
    pub magnitudes: &'static [f32],
    /// Whether the output includes the input, which then must not hide the error of the rest.
    pub residual: bool,
    /// Positions that the first sequence gets before the others start.
    pub depth: usize,
}

/// A sequence's share of a step. The nth share belongs to the nth sequence.
#[derive(Clone, Copy)]
struct Share {
    kind: Kind,
    tokens: usize,
    /// Whether all its tokens have logits, or only the last.
    scored: bool,
}

/// Where a vector of logits came from.
struct Origin {
    row: usize,
    position: usize,
    /// The vector that stood in for the token's embedding.
    vector: Option<Vec<f32>>,
}

impl Case {
    pub fn new(program: Program) -> Self {
        Self { program, magnitudes: &[1.0], residual: false, depth: 0 }
    }

    pub fn compare(&self, device: &dyn Device, tolerance: f32, report: &mut Report) -> Checked {
        let steps = steps(self.depth);
        let mut rigs = [
            Rig::load(device, &self.program, CAPACITY)?,
            Rig::load(&Reference, &self.program, CAPACITY)?,
        ];
        // Both rigs shuffle alike, so one list of seats serves them.
        let mut seats = Vec::new();
        for sequence in 0..steps.iter().map(Vec::len).max().unwrap_or(0) {
            let length = steps.iter().filter_map(|step| step.get(sequence)).map(|s| s.tokens).sum();
            rigs[0].admit(&endless(), length)?;
            seats.push((rigs[1].admit(&endless(), length)?, 0));
        }

        let seeded = &mut Seeded::new(0);
        let mut largest = 0_f32;
        for step in &steps {
            let (mut rows, mut origins) = (Vec::new(), Vec::new());
            for (row, (share, (seat, position))) in step.iter().zip(&mut seats).enumerate() {
                let given = self.input(*share, *position, seeded);
                let first = if share.scored { 0 } else { share.tokens - 1 };
                origins.extend((first..share.tokens).map(|index| {
                    let embedding = given.embeddings.iter().find(|e| e.start == index);
                    let vector = embedding.map(|embedding| embedding.vectors.to_vec());
                    Origin { row, position: *position + index, vector }
                }));
                rigs[1].slide(seat, *position..*position + share.tokens);
                rows.push(seat.row(given));
                *position += share.tokens;
            }
            let (got, outcomes) = rigs[0].observe(rows.clone())?;
            let (expected, _) = rigs[1].observe(rows)?;
            let errors = self.errors(&got, &expected, &origins);
            largest = errors.iter().copied().fold(largest, f32::max);
            report.case(describe(step), |_| {
                judge(&errors, &origins, tolerance)?;
                outcomes.into_iter().try_for_each(|outcome| Ok(outcome.map(drop)?))
            });
        }
        println!("largest error {largest:.1e} in {self}");
        Ok(())
    }

    /// Random tokens, most of which have a vector standing in for them.
    fn input(&self, share: Share, position: usize, seeded: &mut Seeded) -> Given {
        let tokens = seeded.tokens(share.tokens, self.program.token_ids());
        let output =
            if share.scored { Output::Score(vec![0; share.tokens]) } else { Output::Sample };
        let replaced = (0..share.tokens).filter(|index| (position + index) % 5 != 1);
        let embeddings = replaced.map(|start| {
            let magnitude = self.magnitudes[(position + start) % self.magnitudes.len()];
            let vectors = seeded.floats(self.program.embedding_width(), magnitude).into();
            Embedding { start, vectors }
        });
        Given { embeddings: embeddings.collect(), ..given(share.kind, position, &tokens, output) }
    }

    /// For each token, the length of its error over that of its expected output.
    fn errors(&self, got: &[f32], expected: &[f32], origins: &[Origin]) -> Vec<f32> {
        let width = self.program.vocabulary();
        let zero = vec![0.0; width];
        let tokens = got.chunks(width).zip(expected.chunks(width)).zip(origins);
        let errors = tokens.map(|((got, expected), origin)| {
            let base = origin.vector.as_ref().filter(|_| self.residual).unwrap_or(&zero);
            let error = distance(got, expected) / distance(expected, base);
            if error.is_nan() { f32::INFINITY } else { error as f32 }
        });
        errors.collect()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ops = self.program.ops().iter().take(4);
        let names = ops.map(|op| match op {
            Op::Select(_) => op.name().to_owned(),
            _ => op.to_string(),
        });
        write!(f, "[{}]", names.collect::<Vec<_>>().join(" -> "))
    }
}

/// Token counts on both sides of the usual tile sizes, in each kind and in a mix of them.
fn steps(depth: usize) -> Vec<Vec<Share>> {
    let share = |kind, tokens| Share { kind, tokens, scored: true };
    let shares = |kind, counts: &[usize]| counts.iter().map(|&n| share(kind, n)).collect();
    let unscored = |tokens| Share { scored: false, ..share(Prompt, tokens) };
    let mut steps = vec![vec![unscored(250)]; depth / 250];
    let prompts: [&[usize]; 6] = [&[1], &[3], &[5, 3], &[9], &[1, 19, 13], &[70]];
    steps.extend(prompts.map(|counts| shares(Prompt, counts)));
    steps.push(vec![share(Prompt, 237), unscored(63)]);
    steps.extend([1, 3, 8, 9, 33, 70].map(|rows| vec![share(Generated, 1); rows]));
    steps.extend([&[5][..], &[4, 9, 1], &[70]].map(|counts| shares(Generated, counts)));
    steps.push(vec![share(Generated, 1), unscored(17), share(Generated, 3), share(Prompt, 6)]);
    steps
}

fn describe(step: &[Share]) -> String {
    let count = |kind| step.iter().filter(|s| s.kind == kind).map(|s| s.tokens).sum::<usize>();
    format!("{} prompt + {} generated in {} rows", count(Prompt), count(Generated), step.len())
}

fn judge(errors: &[f32], origins: &[Origin], tolerance: f32) -> Checked {
    let worst = errors.iter().zip(origins).max_by(|a, b| a.0.total_cmp(b.0));
    let (&error, Origin { row, position, vector }) = worst.ok_or("the step has no outputs")?;
    ensure(error <= tolerance, || {
        let wrong = errors.iter().filter(|&&error| error > tolerance).count();
        let input = vector.as_ref().map_or("from the table".to_owned(), |vector| {
            format!("up to {:.0e}", vector.iter().copied().fold(0.0, f32::max))
        });
        let all = errors.len();
        format!(
            "{wrong} of {all} wrong, worst {error:.2e} at row {row}, position {position}, input {input}"
        )
    })
}

fn distance(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum::<f64>().sqrt()
}
