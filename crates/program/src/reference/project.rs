//! The definition of [`Project`].

use std::ops::Range;

use super::{Vectors, dot, gated, normalized};
use crate::{Linear, Project, WeightError, Weights};

pub(super) fn project(op: &Project, input: &Vectors) -> Result<Vectors, WeightError> {
    let input: Vectors = input.iter().map(|x| normalized(op.norm.as_ref(), x)).collect();
    let mut output = vec![Vec::new(); input.len()];
    for part in op.weights.parts() {
        output
            .iter_mut()
            .zip(product(part, 0..part.matrix.rows, &input)?)
            .for_each(|(y, more)| y.extend(more));
    }
    if let Weights::Gated { activation, .. } = op.weights {
        output
            .iter_mut()
            .for_each(|y| *y = gated(activation, &y[..y.len() / 2], &y[y.len() / 2..]));
    }
    if let Some(curve) = op.curve {
        output.iter_mut().flatten().for_each(|y| *y = curve.apply(*y));
    }
    Ok(output)
}

pub(super) fn product(
    linear: &Linear,
    rows: Range<usize>,
    input: &Vectors,
) -> Result<Vectors, WeightError> {
    let mut output = vec![Vec::new(); input.len()];
    for row in rows.filter(|_| !input.is_empty()) {
        let weights = linear.matrix.decode(row..row + 1)?;
        let bias = linear.bias.as_ref().map_or(0.0, |bias| bias[row]);
        input.iter().zip(&mut output).for_each(|(x, y)| y.push(dot(&weights, x) + bias));
    }
    Ok(output)
}
