//! Rotary embedding, with each step's sines and cosines worked out once for all layers.

use volano_program::{Rotary, host::Span};

use crate::pool::Pool;

/// The turns of a step's tokens under one [`Rotary`].
pub(crate) struct Turns {
    rotary: Rotary,
    /// For each token, the cosines and then the sines, times the magnitude.
    table: Vec<f32>,
}

impl Turns {
    /// Finds the turns among those `known` for this step, or adds them.
    pub fn find<'a>(
        known: &'a mut Vec<Self>,
        pool: &mut Pool,
        rotary: &Rotary,
        spans: &[Span<'_>],
    ) -> &'a Self {
        let index = known.iter().position(|Self { rotary: other, .. }| {
            other.magnitude == rotary.magnitude && other.frequencies == rotary.frequencies
        });
        let index = index.unwrap_or_else(|| {
            known.push(Self::new(pool, rotary, spans));
            known.len() - 1
        });
        &known[index]
    }

    fn new(pool: &mut Pool, rotary: &Rotary, spans: &[Span<'_>]) -> Self {
        let positions = || spans.iter().flat_map(|span| (span.position..).take(span.tokens.len()));
        let pairs = rotary.frequencies.len();
        let mut table = vec![0.0; positions().count() * 2 * pairs];
        pool.for_each(table.chunks_mut(2 * pairs.max(1)).zip(positions()), |(row, position)| {
            for (pair, frequency) in rotary.frequencies.iter().enumerate() {
                let (sin, cos) = (*position as f32 * frequency).sin_cos();
                (row[pair], row[pairs + pair]) = (cos * rotary.magnitude, sin * rotary.magnitude);
            }
        });
        Self { rotary: rotary.clone(), table }
    }

    /// Turns a head of the step's `token`.
    #[inline(always)]
    pub fn apply(&self, token: usize, head: &mut [f32]) {
        let pairs = self.rotary.frequencies.len();
        let (cosines, sines) = self.table[token * 2 * pairs..][..2 * pairs].split_at(pairs);
        let (firsts, seconds) = head.split_at_mut(pairs);
        for ((a, b), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}
