//! Vector functions that several kernels need.

use std::f32::consts::LOG2_E;

use volano_program::{Activation, Norm};

use crate::isa::{Core, MAX_LANES};

/// Adding this rounds a small float to an integer, and leaves that in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// `e^x` to a few units in the last place. It is zero below -88, stops growing at 88, and keeps NaN.
#[inline(always)]
pub(crate) fn exp<C: Core>(c: C, x: C::Floats) -> C::Floats {
    const EXPONENT_BIAS: f32 = 127.0;
    /// ln 2, as a part with few bits and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let x = c.min(c.splat(88.0), c.max(c.splat(-88.0), x));
    let exponent = c.mul_add(x, c.splat(LOG2_E), c.splat(ROUNDER + EXPONENT_BIAS));
    let twos = c.add(exponent, c.splat(-ROUNDER - EXPONENT_BIAS));
    let rest = c.mul_add(twos, c.splat(-LN_2[1]), c.mul_add(twos, c.splat(-LN_2[0]), x));
    let mut series = c.splat(1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = c.mul_add(series, rest, c.splat(1.0 / factorial));
    }
    c.mul(series, c.as_floats(c.shift_left(c.as_words(exponent), 23)))
}

#[inline(always)]
pub(crate) fn activate<C: Core>(c: C, activation: Activation, x: C::Floats) -> C::Floats {
    match activation {
        _ => c.div(x, c.add(c.splat(1.0), exp(c, c.mul(x, c.splat(-1.0))))),
    }
}

/// Loads up to a vector, with `fill` in the lanes past the end of `from`.
#[inline(always)]
pub(crate) fn load_padded<C: Core>(c: C, from: &[f32], fill: f32) -> C::Floats {
    if from.len() >= C::LANES {
        return c.load(from);
    }
    let mut padded = [fill; MAX_LANES];
    padded[..from.len()].copy_from_slice(from);
    c.load(&padded)
}

/// The largest element, or minus infinity if there is none.
#[inline(always)]
pub(crate) fn largest<C: Core>(c: C, x: &[f32]) -> f32 {
    let mut largest = c.splat(f32::NEG_INFINITY);
    for x in x.chunks(C::LANES) {
        largest = c.max(largest, load_padded(c, x, f32::NEG_INFINITY));
    }
    c.max_lane(largest)
}

/// Writes `x` to `out`, through `norm` if there is one.
#[inline(always)]
pub(crate) fn normalize<C: Core>(c: C, norm: Option<&Norm>, x: &[f32], out: &mut [f32]) {
    let Some(norm) = norm else { return out.copy_from_slice(x) };
    let mut squares = c.splat(0.0);
    for x in x.chunks(C::LANES) {
        let x = load_padded(c, x, 0.0);
        squares = c.mul_add(x, x, squares);
    }
    let factor = (c.sum_lanes(squares) / x.len() as f32 + norm.epsilon).sqrt().recip();
    for ((out, x), weight) in out.iter_mut().zip(x).zip(&norm.weight) {
        *out = x * factor * weight;
    }
}
