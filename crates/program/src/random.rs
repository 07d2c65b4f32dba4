//! Seeded weights in any encoding, for tests and for timing a shape without its checkpoint.

use std::{iter::repeat_with, ops::Range, sync::Arc};

use fastrand::Rng;
use half::f16;

use crate::{EncodedRows, Encoding, IntegerEncoding, Matrix, WeightError, WeightSource};

impl Matrix {
    /// Uneven weights of mean near zero and about the given `deviation`, made as they are read.
    pub fn random(
        rows: usize,
        columns: usize,
        encoding: Encoding,
        deviation: f32,
        seed: u64,
    ) -> Self {
        let source =
            Arc::new(Random { columns, encoding, deviation, seed: Rng::with_seed(seed).u64(..) });
        Self { rows, columns, encoding, source }
    }
}

struct Random {
    columns: usize,
    encoding: Encoding,
    deviation: f32,
    seed: u64,
}

/// The deviation of a uniform distribution of width one.
const UNIFORM_DEVIATION: f32 = 0.288_675;

impl WeightSource for Random {
    fn append(&self, rows: Range<usize>, out: &mut EncodedRows) -> Result<(), WeightError> {
        for row in rows {
            let mut rng = Rng::with_seed(self.seed.wrapping_add(row as u64)).fork();
            match self.encoding {
                Encoding::Float(float) => (0..self.columns).for_each(|_| {
                    let weight = (rng.f32() - 0.5) * self.deviation / UNIFORM_DEVIATION;
                    float.encode(weight, &mut out.codes);
                }),
                Encoding::Integer(integer) => self.append_integers(integer, &mut rng, out),
            }
        }
        Ok(())
    }
}

impl Random {
    fn append_integers(&self, encoding: IntegerEncoding, rng: &mut Rng, out: &mut EncodedRows) {
        let start = out.codes.len();
        out.codes.resize(start + self.columns, 0);
        rng.fill(&mut out.codes[start..]);
        out.codes[start..].iter_mut().for_each(|code| *code >>= 8 - encoding.bits);

        let levels = f32::from(1_u16 << encoding.bits);
        let groups = if encoding.two_level { self.columns / encoding.group } else { 0 };
        let typical_multiple = if groups == 0 {
            1.0
        } else if encoding.offsets {
            out.scale_multiples.extend(repeat_with(|| rng.i8(16..64)).take(groups));
            out.offset_multiples.extend(repeat_with(|| rng.u8(16..64)).take(groups));
            50.0
        } else {
            out.scale_multiples.extend(repeat_with(|| rng.i8(..)).take(groups));
            74.0
        };
        let typical_scale = self.deviation / (levels * UNIFORM_DEVIATION * typical_multiple);
        for _ in 0..self.columns / encoding.block() {
            let sign = if encoding.offsets || rng.bool() { 1.0 } else { -1.0 };
            let scale = sign * typical_scale * (0.5 + rng.f32());
            out.scales.push(f16::from_f32(scale));
            if encoding.offsets {
                let centre = (levels - 1.0) / 2.0 - f32::from(encoding.zero);
                out.offsets.push(f16::from_f32(-scale * centre));
            }
        }
    }
}
