//! A causal convolution of each channel apart, followed by SiLU.

use crate::{
    isa::Core,
    math::{damp, load_padded, store_clipped},
};

pub(crate) struct Convolution {
    /// By tap, then channel.
    weights: Vec<f32>,
    channels: usize,
}

impl Convolution {
    /// `weights` are by channel, then tap, the oldest first.
    pub fn new(weights: &[f32], channels: usize) -> Self {
        let taps = weights.len() / channels;
        let tap = |tap| weights.iter().skip(tap).step_by(taps).copied();
        Self { weights: (0..taps).flat_map(tap).collect(), channels }
    }

    /// Fills `out` with the channels from `first` on. `inputs` are those of the latest taps.
    #[inline(always)]
    pub fn apply<C: Core>(&self, c: C, inputs: &[&[f32]], first: usize, out: &mut [f32]) {
        let weights = &self.weights[self.weights.len() - inputs.len() * self.channels..];
        out.fill(0.0);
        for (taps, input) in weights.chunks_exact(self.channels).zip(inputs) {
            for ((sum, tap), x) in out.iter_mut().zip(&taps[first..]).zip(&input[first..]) {
                *sum += tap * x;
            }
        }
        for out in out.chunks_mut(C::LANES) {
            let sum = load_padded(c, out, 0.0);
            store_clipped(c, damp(c, sum, sum), out);
        }
    }
}
