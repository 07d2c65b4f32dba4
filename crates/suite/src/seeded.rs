//! Repeatable weights and inputs.

use std::iter::repeat_with;

use fastrand::Rng;
use volano_program::{Encoding, Linear, Matrix, Norm, Rotary};

/// A stream of test data that depends on its seed alone.
pub struct Seeded(pub Rng);

impl Seeded {
    pub fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    /// Bell-shaped values around zero.
    pub fn floats(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        let bell = || (self.0.f32() + self.0.f32() + self.0.f32() - 1.5) * 2.0 * deviation;
        repeat_with(bell).take(count).collect()
    }

    /// A matrix whose outputs are about `gain` times the size of its inputs.
    pub fn matrix(&mut self, rows: usize, columns: usize, encoding: Encoding, gain: f32) -> Matrix {
        Matrix::random(rows, columns, encoding, gain / (columns as f32).sqrt(), self.0.u64(..))
    }

    /// A layer that keeps the size of its inputs.
    pub fn linear(
        &mut self,
        rows: usize,
        columns: usize,
        encoding: Encoding,
        bias: bool,
    ) -> Linear {
        let matrix = self.matrix(rows, columns, encoding, 1.0);
        Linear { matrix, bias: bias.then(|| self.floats(rows, 0.5)) }
    }

    pub fn norm(&mut self, width: usize) -> Norm {
        Norm { weight: repeat_with(|| 0.5 + self.0.f32()).take(width).collect(), epsilon: 1e-6 }
    }
}

/// The usual frequencies for turning the first `width` elements of a head.
pub fn rotary(width: usize) -> Rotary {
    let frequency = |pair| 10_000_f32.powf(-2.0 * pair as f32 / width as f32);
    Rotary { frequencies: (0..width / 2).map(frequency).collect(), magnitude: 1.0 }
}
