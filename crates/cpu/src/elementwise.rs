//! The small ops, which move and combine elements.

use volano_program::{Adjust, Gate, Mix, Normalize, Patches, Permute, Pixels, Value, host::Span};

use crate::{
    isa::Core,
    math::{activate_all, add_scaled, inverse_root, normalize, scale, sum},
    pool::{GRAIN, Pool},
};

/// The values of a step, as an op sees them while its output is taken out.
#[derive(Clone, Copy)]
pub(crate) struct Values<'a> {
    pub buffers: &'a [Vec<f32>],
    pub widths: &'a [usize],
    pub tokens: usize,
}

impl<'a> Values<'a> {
    pub fn all(self, value: Value) -> &'a [f32] {
        &self.buffers[value.0][..self.tokens * self.widths[value.0]]
    }

    pub fn of(self, token: usize, value: Value) -> &'a [f32] {
        &self.buffers[value.0][token * self.widths[value.0]..][..self.widths[value.0]]
    }
}

/// Calls `kernel` with the index and the output of each token, and with room for another `spare`.
#[inline(always)]
pub(crate) fn for_each_token<C: Core>(
    c: C,
    pool: &mut Pool,
    output: &mut [f32],
    (width, spare): (usize, usize),
    kernel: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) {
    let grain = GRAIN.div_ceil(width);
    pool.for_each(output.chunks_mut(grain * width).enumerate(), |(share, outputs)| {
        let mut spare = vec![0.0; spare];
        for (token, output) in (*share * grain..).zip(outputs.chunks_mut(width)) {
            c.run(
                #[inline(always)]
                || kernel(token, output, &mut spare),
            );
        }
    });
}

pub(crate) fn mix<C: Core>(c: C, pool: &mut Pool, op: &Mix, values: Values<'_>, out: &mut [f32]) {
    let width = values.widths[op.output.0];
    for_each_token(
        c,
        pool,
        out,
        (width, 2 * width),
        #[inline(always)]
        |token, output, normed| {
            for (term, normed) in op.terms.iter().zip(normed.chunks_mut(width)) {
                let x =
                    if term.input == op.output { &*output } else { values.of(token, term.input) };
                let run = term.norm.as_ref().map_or(width, |norm| norm.weight.len());
                for (x, normed) in x.chunks(run).zip(normed.chunks_mut(run)) {
                    normalize(c, term.norm.as_ref(), x, normed);
                }
            }
            output.fill(0.0);
            for (term, normed) in op.terms.iter().zip(normed.chunks(width)) {
                add_scaled(output, term.scale, normed);
            }
        },
    );
}

pub(crate) fn gate<C: Core>(c: C, pool: &mut Pool, op: &Gate, values: Values<'_>, out: &mut [f32]) {
    let width = values.widths[op.output.0];
    for_each_token(
        c,
        pool,
        out,
        (width, 0),
        #[inline(always)]
        |token, output, _| {
            output.copy_from_slice(&values.of(token, op.up)[op.up_start..][..width]);
            activate_all(c, op.activation, values.of(token, op.gate), output);
        },
    );
}

pub(crate) fn permute<C: Core>(
    c: C,
    pool: &mut Pool,
    op: &Permute,
    values: Values<'_>,
    out: &mut [f32],
) {
    for_each_token(c, pool, out, (op.order.len(), 0), |token, output, _| {
        let x = values.of(token, op.input);
        output.iter_mut().zip(&*op.order).for_each(|(y, &index)| *y = x[index as usize]);
    });
}

pub(crate) fn normalize_runs<C: Core>(
    c: C,
    pool: &mut Pool,
    op: &Normalize,
    values: Values<'_>,
    out: &mut [f32],
) {
    for_each_token(
        c,
        pool,
        out,
        (op.norm.weight.len(), op.run),
        #[inline(always)]
        |token, output, centered| {
            let runs = values.of(token, op.input).chunks(op.run).zip(op.norm.weight.chunks(op.run));
            for ((x, weights), output) in runs.zip(output.chunks_mut(op.run)) {
                let mean = if op.centered { sum(c, x) / op.run as f32 } else { 0.0 };
                for (centered, x) in centered.iter_mut().zip(x) {
                    *centered = x - mean;
                }
                scale(centered, inverse_root(c, centered, op.norm.epsilon), weights, output);
            }
            add_scaled(output, 1.0, op.bias.as_deref().unwrap_or_default());
        },
    );
}

pub(crate) fn adjust<C: Core>(
    c: C,
    pool: &mut Pool,
    op: &Adjust,
    values: Values<'_>,
    out: &mut [f32],
) {
    for_each_token(
        c,
        pool,
        out,
        (op.settings.len(), 0),
        #[inline(always)]
        |token, output, _| {
            let elements = values.of(token, op.input).iter().zip(&op.settings);
            for (y, (x, &[scale, shift, low, high])) in output.iter_mut().zip(elements) {
                // Unlike `clamp`, this has no panic to keep it from being vectorized.
                let x = x * scale + shift;
                let x = if x < low { low } else { x };
                *y = if x > high { high } else { x };
            }
        },
    );
}

pub(crate) fn pixels(op: &Pixels, patches: &Patches, out: &mut [f32]) {
    for (levels, bytes) in out.as_chunks_mut().0.iter_mut().zip(patches.pixels.as_chunks::<3>().0) {
        *levels =
            [0, 1, 2].map(|color| f32::from(bytes[color]) * op.scale[color] + op.shift[color]);
    }
}

pub(crate) fn join_patches<C: Core>(
    c: C,
    pool: &mut Pool,
    op: &volano_program::Pool,
    values: Values<'_>,
    out: &mut [f32],
) {
    for_each_token(
        c,
        pool,
        out,
        (values.widths[op.output.0], 0),
        #[inline(always)]
        |token, output, _| {
            output.fill(0.0);
            for patch in 0..op.patches {
                let x = values.of(token * op.patches + patch, op.input);
                if op.averages {
                    add_scaled(output, (op.patches as f32).recip(), x);
                } else {
                    output[patch * x.len()..][..x.len()].copy_from_slice(x);
                }
            }
        },
    );
}

pub(crate) fn select(spans: &[Span<'_>], width: usize, input: &[f32], output: &mut [f32]) {
    let (mut end, mut filled) = (0, 0);
    for span in spans {
        let count = span.outputs * width;
        end += span.tokens.len() * width;
        output[filled..filled + count].copy_from_slice(&input[end - count..end]);
        filled += count;
    }
}
