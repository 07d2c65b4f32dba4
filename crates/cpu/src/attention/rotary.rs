//! Rotary embedding, with each step's sines and cosines worked out once for all layers.

use volano_program::{Rotary, host::Span};

use super::tokens;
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
            other.magnitude == rotary.magnitude
                && other.frequencies == rotary.frequencies
                && other.axes == rotary.axes
        });
        let index = index.unwrap_or_else(|| {
            known.push(Self::new(pool, rotary, spans));
            known.len() - 1
        });
        &known[index]
    }

    fn new(pool: &mut Pool, rotary: &Rotary, spans: &[Span<'_>]) -> Self {
        let size = 2 * rotary.frequencies.len();
        let mut table = vec![0.0; tokens(spans).count() * size];
        pool.for_each(table.chunks_mut(size.max(1)).zip(tokens(spans)), |(row, (span, index))| {
            fill(rotary, span.coordinates_of(*index), row);
        });
        Self { rotary: rotary.clone(), table }
    }

    /// Those of one token, which need not be in this step.
    pub fn at(rotary: &Rotary, coordinates: [u32; 3]) -> Self {
        let mut table = vec![0.0; 2 * rotary.frequencies.len()];
        fill(rotary, coordinates, &mut table);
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

fn fill(rotary: &Rotary, coordinates: [u32; 3], row: &mut [f32]) {
    let pairs = rotary.frequencies.len();
    for (pair, frequency) in rotary.frequencies.iter().enumerate() {
        let (sin, cos) = (coordinates[rotary.axis(pair)] as f32 * frequency).sin_cos();
        (row[pair], row[pairs + pair]) = (cos * rotary.magnitude, sin * rotary.magnitude);
    }
}
