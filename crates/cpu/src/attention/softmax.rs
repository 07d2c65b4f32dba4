//! A softmax-weighted sum that is built up a page at a time.

use volano_program::PAGE_TOKENS;

use crate::{
    isa::Core,
    math::{add_scaled, exp, largest},
};

/// For each query, what the positions so far add up to.
pub(super) struct Mix {
    /// The largest score, to which weights are relative.
    peaks: Vec<f32>,
    /// The sum of the weights.
    totals: Vec<f32>,
    /// The weighted sum of the values.
    pub values: Vec<f32>,
    width: usize,
}

impl Mix {
    pub fn new(queries: usize, width: usize) -> Self {
        let (peaks, totals) = (vec![f32::MIN; queries], vec![0.0; queries]);
        Self { peaks, totals, values: vec![0.0; queries * width], width }
    }

    /// Gives a query that has seen nothing a score that brings no value.
    pub fn start_with_sink(&mut self, query: usize, score: f32) {
        (self.peaks[query], self.totals[query]) = (score, 1.0);
    }

    /// Turns a query's scores for a page into weights. The caller adds the weighted values.
    #[inline(always)]
    pub fn weigh<C: Core>(&mut self, c: C, query: usize, scores: &mut [f32; PAGE_TOKENS]) {
        self.raise_peak(c, query, largest(c, scores));
        let (minus_peak, mut total) = (c.splat(-self.peaks[query]), c.splat(0.0));
        for scores in scores.chunks_exact_mut(C::LANES) {
            let weights = exp(c, c.add(c.load(scores), minus_peak));
            c.store(weights, scores);
            total = c.add(total, weights);
        }
        self.totals[query] += c.sum_lanes(total);
    }

    #[inline(always)]
    fn raise_peak<C: Core>(&mut self, c: C, query: usize, peak: f32) {
        if peak > self.peaks[query] {
            let factor = c.max_lane(exp(c, c.splat(self.peaks[query] - peak)));
            self.peaks[query] = peak;
            self.totals[query] *= factor;
            for value in &mut self.values[query * self.width..][..self.width] {
                *value *= factor;
            }
        }
    }

    /// Adds later positions. A query that saw none of them keeps its bits.
    #[inline(always)]
    pub fn merge<C: Core>(&mut self, c: C, later: &Self) {
        for (query, values) in later.values.chunks_exact(self.width).enumerate() {
            if later.totals[query] == 0.0 {
                continue;
            }
            self.raise_peak(c, query, later.peaks[query]);
            let factor = c.max_lane(exp(c, c.splat(later.peaks[query] - self.peaks[query])));
            self.totals[query] += factor * later.totals[query];
            add_scaled(&mut self.values[query * self.width..], factor, values);
        }
    }

    #[inline(always)]
    pub fn finish(&self, query: usize, out: &mut [f32]) {
        let factor = self.totals[query].recip();
        for (out, value) in out.iter_mut().zip(&self.values[query * self.width..]) {
            *out = value * factor;
        }
    }
}
