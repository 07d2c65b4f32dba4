//! The ops on residual streams, and the n-grams that feed one of them.

use volano_program::{Blend, Device, Matrix, Op, Select};

use super::{Case, Chain, EXTREMES, batches, check};
use crate::seeded::{BF16, F32, INT8, Seeded, TWO_LEVEL4};

/// Blends, spreads and infusions, with whole and with ragged streams.
pub fn streams(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(10);
    let table = |width, deviation, seed| Matrix::random(21, width, F32, deviation, seed);
    let mut cases = Vec::new();
    for (count, width) in [(4, 640), (3, 67)] {
        let all = count * width;
        let mut chain = Chain::plain(all);
        let gates = chain.look_up(table(all, 2.0, 1), 1.0);
        let chain =
            chain.then(width, |streams, output| Op::Blend(Blend { streams, gates, output }));
        cases.push(Case { batches: batches::few(), ..chain.select().case() });

        let mut chain = Chain::plain(all);
        let input = chain.look_up(table(width, 100.0, 2), 1.0);
        let chain =
            chain.back(|_, streams| Op::Spread(seeded.spread(input, streams, count, width)));
        let case = Case { magnitudes: EXTREMES, residual: true, ..chain.select().case() };
        cases.push(Case { batches: batches::few(), ..case });

        let mut chain = Chain::plain(all);
        let input = chain.look_up(table(all + width, 1.0, 3), 1.0);
        let chain = chain.back(|_, streams| Op::Infuse(seeded.infuse(input, streams, all)));
        cases.push(Case { residual: true, ..chain.select().case() });
    }
    check(device, tolerance, cases);
}

/// Rows by hash, across steps and boundaries. One token in seven is the boundary.
pub fn ngrams(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(11);
    let cases = [(BF16, 20), (INT8, 160), (TWO_LEVEL4, 256)].map(|(encoding, columns)| {
        let mut chain = Chain::plain(32);
        let rows = chain
            .beside(6 * columns, |output| Op::Ngrams(seeded.ngrams(output, 3, columns, encoding)));
        let chain = chain.then(6 * columns, |_, output| Op::Select(Select { input: rows, output }));
        // Nothing here reads the embedding, so nothing would fault.
        let mut batches = batches::aligned();
        batches
            .truncate(batches.iter().take_while(|batch| batch.iter().all(|s| !s.faulty)).count());
        Case { batches, ..chain.case() }
    });
    check(device, tolerance, cases);
}
