//! The small ops.

use volano_program::{Activation, Device, Gate, Matrix, Mix, Op, Permute, Term};

use super::{Case, Chain, EXTREMES, batches, check};
use crate::seeded::{BF16, CLAMPED, F32, INT8, Seeded};

/// Scaled tables, second tables that ignore stand-ins, mixes, gates and permutations.
pub fn elementwise(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(7);
    let table = |width, encoding, seed| Matrix::random(21, width, encoding, 1.0, seed);
    let term = |input, norm, scale| Term { input, norm, scale };
    let case = |chain: Chain| Case { batches: batches::few(), ..chain.case() };
    let mut cases = Vec::new();

    let mut chain = Chain::scaled(table(96, INT8, 1), 3.3);
    let second = chain.look_up(table(96, BF16, 2), 0.4);
    let chain = chain.then(96, |first, output| {
        Op::Mix(Mix { terms: [term(first, None, 0.7), term(second, None, -2.0)], output })
    });
    cases.push(case(chain.select()));

    // In place: on the first term with norms over runs, and on the second with one over all.
    for (width, run) in [(5 * 72, 72), (2560, 2560)] {
        let mut chain = Chain::new(table(width, F32, 3));
        let other = chain.look_up(table(width, F32, 4), 5.0);
        let chain = chain.back(|own, output| {
            let own = term(own, Some(seeded.norm(run)), 0.7);
            let terms = match run < width {
                true => [own, term(other, Some(seeded.norm(run)), 1.3)],
                false => [term(other, None, 0.2), own],
            };
            Op::Mix(Mix { terms, output })
        });
        cases.push(Case { magnitudes: EXTREMES, ..case(chain.select()) });
    }

    let mut chain = Chain::new(table(80, F32, 5));
    let up = chain.look_up(table(300, F32, 6), 1.0);
    let chain = chain.then(75, |gate, output| {
        Op::Gate(Gate { gate, up, up_start: 151, activation: Activation::Gelu, output })
    });
    cases.push(Case { magnitudes: &[1.0, 30.0], ..case(chain.select()) });
    let halves = Chain::plain(2 * 1100).then(1100, |both, output| {
        Op::Gate(Gate { gate: both, up: both, up_start: 1100, activation: CLAMPED, output })
    });
    cases.push(case(halves.select()));

    let mut permute = |chain: Chain, from, to| {
        let order = seeded.tokens(to, from).into();
        chain.then(to, |input, output| Op::Permute(Permute { input, order, output }))
    };
    let widened = permute(Chain::plain(301), 301, 1500).select();
    cases.push(case(permute(widened, 1500, 1027)));
    check(device, tolerance, cases);
}
