//! Seeded weights in any encoding, for tests and for timing a shape without its checkpoint.

use std::{
    iter::repeat_with,
    ops::{Range, RangeInclusive},
    sync::Arc,
};

use fastrand::Rng;

use crate::{
    Code, EncodedRows, Encoding, FloatType, Grouped, Matrix, Offset, Scale, WeightError,
    WeightSource,
};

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
                Encoding::Grouped(grouped) => self.append_groups(grouped, &mut rng, out),
            }
        }
        Ok(())
    }
}

impl Random {
    fn append_groups(&self, encoding: Grouped, rng: &mut Rng, out: &mut EncodedRows) {
        let (bits, groups) = (encoding.code.bits(), self.columns / encoding.group);
        let start = out.codes.len();
        out.codes.resize(start + self.columns, 0);
        let codes = &mut out.codes[start..];
        rng.fill(codes);
        codes.iter_mut().for_each(|code| *code >>= 8 - bits);
        let levels = f32::from(1_u16 << bits);
        let code_deviation = match encoding.code {
            Code::Integer { .. } => levels * UNIFORM_DEVIATION,
            Code::Fp4 => 2.9,
            Code::Iq4 => 68.0,
            Code::Fp8 => {
                // The code with every bit set is not a number.
                codes.iter_mut().for_each(|code| *code -= u8::from(*code & 127 == 127));
                107.0
            }
        };

        let typical_scale = self.deviation / code_deviation;
        let mut bytes = |range: RangeInclusive<u8>, into: &mut Vec<u8>| {
            into.extend(repeat_with(|| rng.u8(range.clone())).take(groups));
        };
        let (float, typical_multiple) = match (encoding.scale, encoding.offset) {
            (Scale::Float(float), _) => (float, 1.0),
            (Scale::TwoLevel, Offset::LikeScale) => {
                let most = if bits == 2 { 15 } else { 63 };
                bytes(most / 4..=most, &mut out.scale_multiples);
                bytes(most / 4..=most, &mut out.offset_multiples);
                (FloatType::F16, 0.8 * f32::from(most))
            }
            (Scale::TwoLevel, _) => {
                bytes(0..=255, &mut out.scale_multiples);
                (FloatType::F16, 74.0)
            }
            (Scale::Fp8, _) => {
                bytes(96..=126, &mut out.scale_multiples);
                (FloatType::F32, 190.0)
            }
            (Scale::PowerOfTwo, _) => {
                let exponent = ((typical_scale.to_bits() >> 23) as u8).clamp(1, 253);
                return bytes(exponent - 1..=exponent + 1, &mut out.scale_multiples);
            }
        };
        if encoding.offset == Offset::ZeroPoint {
            let middle = 1 << (bits - 1);
            bytes(middle - 2..=middle + 1, &mut out.zero_points);
        }
        for _ in 0..encoding.scales_in_row(self.columns) {
            let sign = if encoding.offset == Offset::LikeScale || rng.bool() { 1.0 } else { -1.0 };
            let scale = sign * typical_scale / typical_multiple * (0.5 + rng.f32());
            out.scales.push(float.round(scale));
            if encoding.offset == Offset::LikeScale {
                out.offsets.push(float.round(-scale * (levels - 1.0) / 2.0));
            }
        }
    }
}
