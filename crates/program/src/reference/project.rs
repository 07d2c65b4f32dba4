//! The definition of [`Project`].

use super::{Vectors, dot, normalized};
use crate::{Activation, Linear, Project, WeightError, Weights};

pub(super) fn project(
    op: &Project,
    input: &Vectors,
    output: &Vectors,
) -> Result<Vectors, WeightError> {
    let input: Vectors = input.iter().map(|x| normalized(op.norm.as_ref(), x)).collect();
    let mut product = vec![Vec::new(); input.len()];
    for part in op.weights.parts() {
        append_product(part, &input, &mut product)?;
    }
    if let Weights::Gated { activation, .. } = op.weights {
        for y in &mut product {
            let (gate, up) = y.split_at(y.len() / 2);
            *y = gate.iter().zip(up).map(|(&gate, up)| activate(activation, gate) * up).collect();
        }
    }
    if op.accumulate {
        product.iter_mut().flatten().zip(output.iter().flatten()).for_each(|(y, old)| *y += old);
    }
    Ok(product)
}

fn append_product(
    linear: &Linear,
    input: &Vectors,
    product: &mut Vectors,
) -> Result<(), WeightError> {
    for row in 0..linear.matrix.rows {
        let weights = linear.matrix.decode(row..row + 1)?;
        let bias = linear.bias.as_ref().map_or(0.0, |bias| bias[row]);
        input.iter().zip(product.iter_mut()).for_each(|(x, y)| y.push(dot(&weights, x) + bias));
    }
    Ok(())
}

fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
    }
}
