//! Attention that sees only the blocks that an indexer picks.

use volano_program::{Attention, Device, Indexer, Matrix, Op, Rotary};

use super::attention::{input_width, plain, start};
use super::{Case, Chain, batches, check};
use crate::seeded::{Seeded, three_axes};

/// Choices that rounding cannot change must be exact, ties included. With random scores a near tie
/// may fall either way, so there a few tokens may differ.
pub fn indexer(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(12);
    let mut cases = Vec::new();
    for (op, [heads, width, block, kept], depth) in [
        (plain(2, 1, 64), [2, 32, 4, 5], 0),
        (plain(2, 1, 64), [1, 64, 4, 200], 1500),
        (Attention { gated: true, ..plain(12, 1, 256) }, [4, 128, 4, 18], 0),
    ] {
        let indexer = seeded.indexer(heads, width, block, kept);
        let op = Attention { rotary: Rotary::new([].into()), indexer: Some(indexer), ..op };
        let chain = Chain::new(clear_inputs(&op, seeded))
            .then(op.heads * op.head_width, |input, output| {
                Op::Attention(Attention { input, output, ..op })
            });
        cases.push(Case {
            magnitudes: &[],
            batches: batches::usual(depth),
            ..chain.select().case()
        });
    }
    for block in [4, 2] {
        let indexer = Some(seeded.indexer(4, 64, block, 6));
        let op = Attention { rotary: three_axes(32), indexer, ..plain(4, 2, 64) };
        cases.push(Case { images: true, outliers: 0.03, ..start(op).select().case() });
    }
    check(device, tolerance, cases);
}

/// A table whose blocks score on a few well-separated levels, the order of which depends on the
/// query's sign. Whole numbers add up exactly, so blocks on one level tie.
fn clear_inputs(op: &Attention, seeded: &mut Seeded) -> Matrix {
    let Some(Indexer { width, .. }) = op.indexer else { unreachable!("the op has an indexer") };
    let rows = (0..35).flat_map(|id| {
        let mut row = seeded.floats(op.indexer_start(), 1.0);
        row.resize(input_width(op), 0.0);
        let (queries, key) = row.split_at_mut(input_width(op) - width);
        let sign = if id % 2 == 0 { 1.0 } else { -1.0 };
        queries[op.indexer_start()..].chunks_mut(width).for_each(|query| query[7] = sign);
        (key[7], key[width - 1]) = ((id % 5) as f32 - 2.0, 2.0);
        row
    });
    Matrix::from_f32(input_width(op), rows.collect())
}
