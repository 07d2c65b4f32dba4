//! Runs one program on a device and on the reference, in batches of many shapes.

use std::{fmt, iter::repeat_with};

use volano_program::{
    Coordinates, Device, Embedding, Fault, Given, Op, Output, Program, Row, TokenId,
    reference::Reference,
};

use super::batches::{self, Batch, Share};
use crate::{
    report::{Checked, Report, same},
    rig::{CAPACITY, Rig, embedded, endless, given},
    seeded::Seeded,
};

/// A program, and the inputs to try it on.
pub struct Case {
    pub program: Program,
    /// The sizes of the vectors that stand in for most tokens, taken in turn. Empty for none.
    pub magnitudes: &'static [f32],
    /// Whether the output includes the input, which then must not hide the error of the rest.
    pub residual: bool,
    /// Whether prompts have runs of stand-ins, and tokens have coordinates of their own.
    pub images: bool,
    /// The share of all tokens that may be wrong, where rounding can rightly change a choice.
    pub outliers: f32,
    pub batches: Vec<Batch>,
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
        let batches = if program.is_recurrent() { batches::aligned() } else { batches::usual(0) };
        Self { program, magnitudes: &[1.0], residual: false, images: false, outliers: 0.0, batches }
    }

    pub fn compare(&self, device: &dyn Device, tolerance: f32, report: &mut Report) -> Checked {
        let mut rigs = [
            Rig::load(device, &self.program, CAPACITY)?,
            Rig::load(&Reference, &self.program, CAPACITY)?,
        ];
        // Both rigs shuffle alike, so one list of seats serves them.
        let mut seats = Vec::new();
        for sequence in 0..self.batches.iter().map(Vec::len).max().unwrap_or(0) {
            let shares = self.batches.iter().filter_map(|batch| batch.get(sequence));
            let length = shares.map(|share| share.tokens).sum();
            rigs[0].admit(&endless(), length)?;
            seats.push((rigs[1].admit(&endless(), length)?, 0));
        }

        let (seeded, dealt) = (&mut Seeded::new(0), &mut 0);
        let (mut largest, mut failures) = (0_f32, Vec::new());
        let (mut wrong, mut compared) = (0, 0);
        for (number, batch) in self.batches.iter().enumerate() {
            let (mut rows, mut origins) = (Vec::new(), Vec::new());
            for (row, (share, (seat, position))) in batch.iter().zip(&mut seats).enumerate() {
                let given = self.input(*share, *position, seeded, dealt);
                let first = if share.scored { 0 } else { share.tokens - 1 };
                origins.extend((first..share.tokens).map(|index| {
                    let embedding = given.embeddings.iter().find(|e| e.start == index);
                    let vector = embedding.map(|embedding| embedding.vectors.to_vec());
                    Origin { row, position: *position + index, vector }
                }));
                rigs[1].slide(seat, *position..*position + share.tokens);
                let coordinates =
                    if self.images { seeded.coordinates(&given) } else { Coordinates::default() };
                rows.push(Row { coordinates, ..seat.row(given) });
                *position += share.tokens;
            }
            let (got, outcomes) = rigs[0].observe(rows.clone())?;
            let (expected, _) = rigs[1].observe(rows)?;

            let errors = self.errors(&got, &expected, &origins).into_iter().zip(&origins);
            let errors: Vec<_> = errors.filter(|(_, origin)| !batch[origin.row].faulty).collect();
            largest = errors.iter().map(|error| error.0).fold(largest, f32::max);
            wrong += errors.iter().filter(|error| error.0 > tolerance).count();
            compared += errors.len();
            let faults: Vec<_> = outcomes.into_iter().map(Result::err).collect();
            let due: Vec<_> = batch.iter().map(|s| s.faulty.then_some(Fault::NotFinite)).collect();
            let misplaced = same("the fault of row", &faults, &due).err();
            let failure = judge(&errors, batch, tolerance)
                .or(misplaced.map(|error| (f32::INFINITY, error.to_string())));
            failures.extend(failure.map(|(error, text)| {
                (error, format!("step {number}, {}: {text}", batches::describe(batch)))
            }));

            for (_, (seat, position)) in batch.iter().zip(&mut seats).filter(|(s, _)| s.faulty) {
                rigs.iter_mut().try_for_each(|rig| rig.backend.admit(seat.slot, &endless()))?;
                *position = 0;
            }
        }
        println!("largest error {largest:.1e} in {self}");
        if wrong as f32 <= self.outliers * compared as f32 {
            failures.retain(|(error, _)| error.is_infinite());
        }
        failures.sort_by(|a, b| b.0.total_cmp(&a.0));
        failures.into_iter().for_each(|(_, text)| report.fail(text));
        Ok(())
    }

    /// `dealt` counts the tokens that have been taken in turn from shares' ranges of ids.
    fn input(
        &self,
        share: Share,
        position: usize,
        seeded: &mut Seeded,
        dealt: &mut usize,
    ) -> Given {
        let width = self.program.embedding_width();
        let tokens = match share.ids {
            None => seeded.tokens(share.tokens, self.program.token_ids()),
            Some(ids) => {
                let deal = || {
                    *dealt += 1;
                    (ids.first + *dealt % ids.count) as TokenId
                };
                repeat_with(deal).take(share.tokens).collect()
            }
        };
        let output =
            if share.scored { Output::Score(vec![0; share.tokens]) } else { Output::Sample };
        let given = given(share.kind, position, &tokens, output);
        if share.faulty && share.ids.is_none() {
            return embedded(given, vec![f32::NAN; share.tokens * width]);
        }
        if self.images {
            return Given { embeddings: seeded.images(&given, width), ..given };
        }
        let replaced = (0..share.tokens).filter(|index| (position + index) % 5 != 1);
        let embeddings = replaced.filter_map(|start| {
            let magnitude =
                self.magnitudes[(position + start).checked_rem(self.magnitudes.len())?];
            Some(Embedding { start, vectors: seeded.floats(width, magnitude).into() })
        });
        Given { embeddings: embeddings.collect(), ..given }
    }

    /// For each token, the length of its error over that of its expected output.
    fn errors(&self, got: &[f32], expected: &[f32], origins: &[Origin]) -> Vec<f32> {
        let width = self.program.vocabulary();
        let tokens = got.chunks(width).zip(expected.chunks(width)).zip(origins);
        let errors = tokens.map(|((got, expected), origin)| {
            relative_error(got, expected, origin.vector.as_deref().filter(|_| self.residual))
        });
        errors.collect()
    }
}

/// The ops that a case is about: the first two that neither embed nor select.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ops = self.program.ops().iter();
        let tested: Vec<_> = ops.filter(|op| !matches!(op, Op::Embed(_) | Op::Select(_))).collect();
        let told: Vec<_> = tested.iter().take(2).map(|op| op.to_string()).collect();
        write!(f, "[{}]", told.join(" -> "))
    }
}

/// The worst error and where it is, if it is too large.
fn judge(errors: &[(f32, &Origin)], batch: &Batch, tolerance: f32) -> Option<(f32, String)> {
    let wrong = errors.iter().filter(|error| error.0 > tolerance);
    let &(error, Origin { row, position, vector }) =
        wrong.clone().max_by(|a, b| a.0.total_cmp(&b.0))?;
    let input = vector.as_ref().map_or("from the table".to_owned(), |vector| {
        format!("up to {:.0e}", vector.iter().copied().fold(0.0, f32::max))
    });
    let input = batch[*row].ids.map_or(input, |ids| ids.name.to_owned());
    let (wrong, all) = (wrong.count(), errors.len());
    Some((
        error,
        format!(
            "{wrong} of {all} wrong, worst {error:.2e} at row {row}, position {position}, input {input}"
        ),
    ))
}

/// The length of the error over that of what is expected beyond `base`.
pub fn relative_error(got: &[f32], expected: &[f32], base: Option<&[f32]>) -> f32 {
    let error = distance(got, expected) / distance(expected, base.unwrap_or(&vec![0.0; got.len()]));
    if error.is_nan() { f32::INFINITY } else { error as f32 }
}

fn distance(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum::<f64>().sqrt()
}
