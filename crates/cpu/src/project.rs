//! The project op: the matrix kernel, and what is fused around it.

use std::ops::Range;

use bytemuck::Zeroable;
use volano_program::{Linear, Project, Weights};

use crate::{
    isa::Core,
    math::activate,
    matrix::{Inputs, Packed, Products, Store, panels, strip_rows},
    memory::Disjoint,
    pool::Pool,
};

struct Part<'a, C> {
    linear: &'a Linear,
    packed: Packed<'a, C>,
    /// Its first output and first strip, were the parts stacked.
    first_output: usize,
    first_strip: usize,
}

pub(crate) fn project<C: Core>(
    c: C,
    pool: &mut Pool,
    store: &Store<C>,
    inputs: &mut Inputs,
    op: &Project,
    x: &[f32],
    output: &mut [f32],
) {
    let (mut parts, mut first_output, mut first_strip) = (Vec::new(), 0, 0);
    for linear in op.weights.parts() {
        let packed = store.get(&linear.matrix);
        packed.kernel.request(inputs);
        parts.push(Part { linear, packed, first_output, first_strip });
        first_output += linear.matrix.rows;
        first_strip += linear.matrix.rows.div_ceil(strip_rows::<C>());
    }
    inputs.prepare(c, pool, op.norm.as_ref(), x, parts[0].linear.matrix.columns);

    let (strips, gated) = match op.weights {
        Weights::Stacked(_) => (first_strip, None),
        Weights::Gated { activation, .. } => (first_strip / 2, Some((activation, &parts[1]))),
    };
    let width = op.weights.width();
    let panels: Vec<_> = panels::<C>(output.len() / width).collect();
    let output = Disjoint::new(output);
    // A strip's panels are consecutive tasks, so its weights come from memory once.
    pool.run(strips * panels.len(), |tasks| {
        let (mut products, mut ups) = (Products::zeroed(), Products::zeroed());
        c.run(
            #[inline(always)]
            || {
                for task in tasks {
                    let (strip, panel) = (task / panels.len(), &panels[task % panels.len()]);
                    let part = &parts[parts.partition_point(|part| part.first_strip <= strip) - 1];
                    let strip = strip - part.first_strip;
                    let rows = part.multiply(c, strip, inputs, panel, &mut products);
                    if let Some((activation, up)) = gated {
                        up.multiply(c, strip, inputs, panel, &mut ups);
                        for (gates, ups) in products.iter_mut().zip(&ups).take(panel.len()) {
                            for at in (0..strip_rows::<C>()).step_by(C::LANES) {
                                let gate = activate(c, activation, c.load(&gates[at..]));
                                c.store(c.mul(gate, c.load(&ups[at..])), &mut gates[at..]);
                            }
                        }
                    }
                    for (token, products) in panel.clone().zip(&products) {
                        let start = token * width + part.first_output;
                        // SAFETY: no other task has both this token and these rows.
                        let output = unsafe { output.part(start + rows.start..start + rows.end) };
                        if op.accumulate {
                            add(output, products);
                        } else {
                            output.copy_from_slice(&products[..rows.len()]);
                        }
                    }
                }
            },
        );
    });
}

impl<C: Core> Part<'_, C> {
    /// Computes one strip, bias included, and returns its rows.
    #[inline(always)]
    fn multiply(
        &self,
        c: C,
        strip: usize,
        inputs: &Inputs,
        panel: &Range<usize>,
        out: &mut Products,
    ) -> Range<usize> {
        self.packed.kernel.multiply(c, self.packed.strip(strip), inputs, panel.clone(), out);
        let first = strip * strip_rows::<C>();
        let rows = first..self.linear.matrix.rows.min(first + strip_rows::<C>());
        if let Some(bias) = &self.linear.bias {
            for out in &mut out[..panel.len()] {
                add(out, &bias[rows.clone()]);
            }
        }
        rows
    }
}

#[inline(always)]
fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}
