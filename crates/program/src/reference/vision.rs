//! The definitions of the ops that start and end a tower.

use super::Vectors;
use crate::{Locate, Patches, Pixels, Pool, WeightError};

pub(super) fn pixels(op: &Pixels, patches: &Patches, width: usize) -> Vectors {
    let level = |(i, &byte): (usize, &u8)| f32::from(byte) * op.scale[i % 3] + op.shift[i % 3];
    patches
        .pixels
        .chunks(width)
        .map(|patch| patch.iter().enumerate().map(level).collect())
        .collect()
}

pub(super) fn locate(op: &Locate, patches: &Patches) -> Result<Vectors, WeightError> {
    let sum = |places: &[(u32, f32); 4]| {
        let mut sum = vec![0.0; op.table.columns];
        for &(row, weight) in places {
            let row = op.table.decode(row as usize..row as usize + 1)?;
            sum.iter_mut().zip(row).for_each(|(sum, x)| *sum += weight * x);
        }
        Ok(sum)
    };
    patches.places.iter().map(sum).collect()
}

pub(super) fn pool(op: &Pool, input: &Vectors) -> Vectors {
    let mean = |run: &[Vec<f32>]| -> Vec<f32> {
        let sums = (0..run[0].len()).map(|i| run.iter().map(|x| x[i]).sum::<f32>());
        sums.map(|sum| sum / op.patches as f32).collect()
    };
    input.chunks(op.patches).map(|run| if op.averages { mean(run) } else { run.concat() }).collect()
}
