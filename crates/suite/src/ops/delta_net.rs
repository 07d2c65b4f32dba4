//! The recurrent op, on inputs that strain its chunked form.

use volano_program::{DeltaNet, Device, Matrix, Op};

use super::{
    Case, Chain,
    batches::{self, Ids},
    check,
};
use crate::seeded::Seeded;

const PLAIN: Ids = Ids::new("unrelated keys", 101);
/// Written at nearly full strength, these make a chunk's triangular system as hard as it gets.
const CORRELATED: Ids = PLAIN.then("correlated keys", 37);
const REPEATED: Ids = CORRELATED.then("one repeated key", 1);

/// From next to no decay, to one whose product over a chunk is far below the least f32.
const DECAY_RATES: [f32; 6] = [1e-4, 16.0, 0.02, 0.5, 2.0, 0.003];

/// Wide and narrow heads in both orders, over several chunks and then token by token.
pub fn delta_net(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(8);
    let shapes = [([2, 4], [128, 128], false), ([2, 6], [32, 48], true), ([3, 3], [64, 32], false)];
    let cases = shapes.map(|(heads, widths, interleaved)| {
        let decay_rates = DECAY_RATES[..heads[1]].to_vec();
        let op = DeltaNet {
            interleaved,
            sigmoid_gate: heads[1] == 3,
            decay_rates,
            ..seeded.delta_net(heads, widths)
        };
        let chain = Chain::new(inputs(&op, seeded)).then(heads[1] * widths[1], |input, output| {
            Op::DeltaNet(DeltaNet { input, output, ..op })
        });
        // Each sequence keeps to one sort of key, and meets every sort as the list is repeated.
        let sorts = [PLAIN, CORRELATED, REPEATED];
        let mut batches = Vec::new();
        for round in 0..sorts.len() {
            for mut batch in batches::aligned() {
                let shares = batch.iter_mut().zip(sorts.iter().cycle().skip(round));
                shares
                    .filter(|(share, _)| !share.faulty)
                    .for_each(|(share, &ids)| *share = share.of(ids));
                batches.push(batch);
            }
            batches.push(vec![batches::generated(1).faulty(); 33]);
        }
        Case { magnitudes: &[], batches, ..chain.select().case() }
    });
    check(device, tolerance, cases);
}

/// A table of the op's inputs.
fn inputs(op: &DeltaNet, seeded: &mut Seeded) -> Matrix {
    let key_width = op.key_heads * op.key_width;
    let strengths = op.channels() + op.value_heads * op.value_width;
    let (steps, width) = (strengths + op.value_heads, strengths + 2 * op.value_heads);
    let common = seeded.floats(key_width, 1.0);
    let rows = (0..=REPEATED.first).flat_map(|id| {
        let mut row = seeded.floats(width, 1.0);
        if id >= CORRELATED.first {
            let keys = row[key_width..].iter_mut().zip(&common);
            keys.for_each(|(key, common)| *key = common + 0.05 * *key);
            row[strengths..steps].iter_mut().for_each(|strength| *strength += 4.0);
        } else if id == 0 {
            // A softplus that exponentiates this overflows.
            row[steps..].fill(100.0);
        }
        row
    });
    Matrix::from_f32(width, rows.collect())
}
