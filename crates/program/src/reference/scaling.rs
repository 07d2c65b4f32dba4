//! The definitions of [`Normalize`] and [`Adjust`].

use super::{Vectors, normalized_runs};
use crate::{Adjust, Normalize};

pub(super) fn normalize(op: &Normalize, input: &Vectors) -> Vectors {
    let centered = |run: &[f32]| -> Vec<f32> {
        let mean = if op.centered { run.iter().sum::<f32>() / run.len() as f32 } else { 0.0 };
        run.iter().map(|x| x - mean).collect()
    };
    let token = |x: &Vec<f32>| {
        let x: Vec<f32> = x.chunks(op.run).flat_map(centered).collect();
        let mut y = normalized_runs(&op.norm, op.run, &x);
        y.iter_mut().zip(op.bias.iter().flatten()).for_each(|(y, bias)| *y += bias);
        y
    };
    input.iter().map(token).collect()
}

pub(super) fn adjust(op: &Adjust, input: &Vectors) -> Vectors {
    let element =
        |(x, &[scale, shift, low, high]): (&f32, &[f32; 4])| (x * scale + shift).clamp(low, high);
    input.iter().map(|x| x.iter().zip(&op.settings).map(element).collect()).collect()
}
