//! The small ops, which move and combine elements.

use volano_program::{Embed, EncodedRows, Gate, Mix, Permute, Value, WeightError, host::Span};

use crate::{
    isa::Core,
    math::{activate_all, add_scaled, normalize},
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

    fn of(self, token: usize, value: Value) -> &'a [f32] {
        &self.buffers[value.0][token * self.widths[value.0]..][..self.widths[value.0]]
    }
}

/// Calls `work` with the index and the output of each token, and with room for another `spare`.
fn for_each_token(
    pool: &mut Pool,
    output: &mut [f32],
    (width, spare): (usize, usize),
    work: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) {
    let grain = GRAIN.div_ceil(width);
    pool.for_each(output.chunks_mut(grain * width).enumerate(), |(share, outputs)| {
        let mut spare = vec![0.0; spare];
        for (token, output) in (*share * grain..).zip(outputs.chunks_mut(width)) {
            work(token, output, &mut spare);
        }
    });
}

/// Only a program's first op takes the embeddings that spans bring.
pub(crate) fn embed(
    op: &Embed,
    spans: &[Span<'_>],
    is_first: bool,
    mut output: &mut [f32],
) -> Result<(), WeightError> {
    let (width, mut row) = (op.table.columns, EncodedRows::default());
    for span in spans {
        let vectors;
        (vectors, output) = output.split_at_mut(span.tokens.len() * width);
        for (&token, vector) in span.tokens.iter().zip(vectors.chunks_mut(width)) {
            op.table.read(token as usize..token as usize + 1, &mut row)?;
            row.decode(op.table.encoding, vector);
            vector.iter_mut().for_each(|element| *element *= op.scale);
        }
        for given in span.embeddings.iter().filter(|_| is_first) {
            vectors[given.start * width..][..given.vectors.len()].copy_from_slice(&given.vectors);
        }
    }
    Ok(())
}

pub(crate) fn mix<C: Core>(c: C, pool: &mut Pool, op: &Mix, values: Values<'_>, out: &mut [f32]) {
    let width = values.widths[op.output.0];
    for_each_token(pool, out, (width, 2 * width), |token, output, normed| {
        c.run(
            #[inline(always)]
            || {
                for (term, normed) in op.terms.iter().zip(normed.chunks_mut(width)) {
                    let x = if term.input == op.output {
                        &*output
                    } else {
                        values.of(token, term.input)
                    };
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
    });
}

pub(crate) fn gate<C: Core>(c: C, pool: &mut Pool, op: &Gate, values: Values<'_>, out: &mut [f32]) {
    let width = values.widths[op.output.0];
    for_each_token(pool, out, (width, 0), |token, output, _| {
        output.copy_from_slice(&values.of(token, op.up)[op.up_start..][..width]);
        c.run(
            #[inline(always)]
            || activate_all(c, op.activation, values.of(token, op.gate), output),
        );
    });
}

pub(crate) fn permute(pool: &mut Pool, op: &Permute, values: Values<'_>, out: &mut [f32]) {
    for_each_token(pool, out, (op.order.len(), 0), |token, output, _| {
        let x = values.of(token, op.input);
        output.iter_mut().zip(&*op.order).for_each(|(y, &index)| *y = x[index as usize]);
    });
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
