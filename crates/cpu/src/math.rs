//! Vector functions that several kernels need.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use volano_program::{Activation, Curve, Norm};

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

/// `x * sigmoid(by)`.
#[inline(always)]
pub(crate) fn damp<C: Core>(c: C, x: C::Floats, by: C::Floats) -> C::Floats {
    c.div(x, c.add(c.splat(1.0), exp(c, c.mul(by, c.splat(-1.0)))))
}

/// Multiplies each of `x` by the sigmoid of the same element of `gates`.
#[inline(always)]
pub(crate) fn damp_all<C: Core>(c: C, gates: &[f32], x: &mut [f32]) {
    for (x, gates) in x.chunks_mut(C::LANES).zip(gates.chunks(C::LANES)) {
        store_clipped(c, damp(c, load_padded(c, x, 0.0), load_padded(c, gates, 0.0)), x);
    }
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

/// [`Activation::apply`] in each lane.
#[inline(always)]
pub(crate) fn activate<C: Core>(
    c: C,
    activation: Activation,
    gate: C::Floats,
    up: C::Floats,
) -> C::Floats {
    let (gate, slope, up) = match activation {
        Activation::Silu => (gate, c.splat(1.0), up),
        Activation::Gelu => {
            const SLOPE: f32 = 1.595_769_2;
            (gate, c.mul_add(c.mul(gate, gate), c.splat(SLOPE * 0.044_715), c.splat(SLOPE)), up)
        }
        Activation::ClampedSilu { limit, slope } => {
            let up = c.max(c.splat(-limit), c.min(c.splat(limit), up));
            (c.min(c.splat(limit), gate), c.splat(slope), c.add(up, c.splat(1.0)))
        }
    };
    c.mul(damp(c, gate, c.mul(gate, slope)), up)
}

/// Replaces each of `ups` with its activation by the same element of `gates`.
#[inline(always)]
pub(crate) fn activate_all<C: Core>(c: C, activation: Activation, gates: &[f32], ups: &mut [f32]) {
    for (ups, gates) in ups.chunks_mut(C::LANES).zip(gates.chunks(C::LANES)) {
        let (gate, up) = (load_padded(c, gates, 0.0), load_padded(c, ups, 0.0));
        store_clipped(c, activate(c, activation, gate, up), ups);
    }
}

/// [`Curve::apply`] in each lane.
#[inline(always)]
pub(crate) fn bend<C: Core>(c: C, curve: Curve, x: C::Floats) -> C::Floats {
    match curve {
        Curve::Cap(cap) => soft_cap(c, cap, x),
        Curve::Silu(factor) => {
            activate(c, Activation::Silu, c.mul(x, c.splat(factor)), c.splat(1.0))
        }
        Curve::Gelu => activate(c, Activation::Gelu, x, c.splat(1.0)),
        Curve::ExactGelu => exact_gelu(c, x),
    }
}

/// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
#[inline(always)]
fn exact_gelu<C: Core>(c: C, x: C::Floats) -> C::Floats {
    let size = c.max(c.mul(x, c.splat(-1.0)), x);
    let t =
        c.div(c.splat(1.0), c.mul_add(size, c.splat(0.327_591_1 * FRAC_1_SQRT_2), c.splat(1.0)));
    let mut series = c.splat(0.0);
    for coefficient in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = c.mul(c.add(series, c.splat(-0.5 * coefficient)), t);
    }
    let minus_tail = c.mul(series, exp(c, c.mul(c.mul(x, x), c.splat(-0.5))));
    c.mul_add(size, minus_tail, c.max(c.splat(0.0), x))
}

/// `cap * tanh(x / cap)`, or NaN if `x` is not finite.
#[inline(always)]
fn soft_cap<C: Core>(c: C, cap: f32, x: C::Floats) -> C::Floats {
    let grown = exp(c, c.mul(x, c.splat(2.0 / cap)));
    let tanh = c.div(c.add(grown, c.splat(-1.0)), c.add(grown, c.splat(1.0)));
    c.mul_add(tanh, c.splat(cap), c.mul(x, c.splat(0.0)))
}

/// Stores as much of a vector as `to` has room for.
#[inline(always)]
pub(crate) fn store_clipped<C: Core>(c: C, x: C::Floats, to: &mut [f32]) {
    if to.len() >= C::LANES {
        return c.store(x, to);
    }
    to.copy_from_slice(&bytemuck::cast_slice(&[x])[..to.len()]);
}

#[inline(always)]
pub(crate) fn dot<C: Core>(c: C, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = c.splat(0.0);
    for (a, b) in a.chunks(C::LANES).zip(b.chunks(C::LANES)) {
        sum = c.mul_add(load_padded(c, a, 0.0), load_padded(c, b, 0.0), sum);
    }
    c.sum_lanes(sum)
}

#[inline(always)]
pub(crate) fn sum<C: Core>(c: C, x: &[f32]) -> f32 {
    let mut sum = c.splat(0.0);
    for x in x.chunks(C::LANES) {
        sum = c.add(sum, load_padded(c, x, 0.0));
    }
    c.sum_lanes(sum)
}

/// `sums += factor * terms`, as far as both reach.
#[inline(always)]
pub(crate) fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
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
    scale(x, inverse_root(c, x, norm.epsilon), &norm.weight, out);
}

/// `1 / sqrt(mean(x²) + epsilon)`.
#[inline(always)]
pub(crate) fn inverse_root<C: Core>(c: C, x: &[f32], epsilon: f32) -> f32 {
    (dot(c, x, x) / x.len() as f32 + epsilon).sqrt().recip()
}

/// `out = x * factor * weights`, as far as all reach.
#[inline(always)]
pub(crate) fn scale(x: &[f32], factor: f32, weights: &[f32], out: &mut [f32]) {
    for ((out, x), weight) in out.iter_mut().zip(x).zip(weights) {
        *out = x * factor * weight;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::isa::Portable;

    #[test]
    fn curves_follow_their_definitions() {
        for curve in [Curve::Cap(3.0), Curve::Silu(0.25), Curve::Gelu, Curve::ExactGelu] {
            for x in (-2000..2000).map(|step| step as f32 / 100.0) {
                let error = bend(Portable, curve, [x; 4])[0] - curve.apply(x);
                assert!(error.abs() < 1e-6 * x.abs().max(1.0), "{curve:?} at {x}");
            }
            assert!(bend(Portable, curve, [f32::NAN; 4])[0].is_nan(), "{curve:?}");
        }
    }
}
