//! Mixtures of experts. Scores come from a table, so that rounding cannot change the routing.

use std::f32::consts::SQRT_2;

use volano_program::{Activation, Device, Encoding, Experts, Matrix, Op, Routing};

use super::{
    Case, Chain,
    batches::{Batch, Ids, generated, prompt},
    check,
};
use crate::{
    ExpertShape,
    seeded::{BF16, CLAMPED, F16, F32, FP4, INT5, INT8, Seeded, TWO_LEVEL4, TWO_LEVEL6},
};

const UNEVEN: Ids = Ids::new("routed at random", 32);
const TIED: Ids = UNEVEN.then("with tied scores", 16);
const SPREAD: Ids = TIED.then("spread evenly", 256);
const CROWDED: Ids = SPREAD.then("all on the same experts", 3);
const POISONED: Ids = CROWDED.then("with a score that is not finite", 3);

/// One program.
#[derive(Clone, Copy)]
struct Mixture {
    shape: ExpertShape,
    width: usize,
    /// Those of gate, up and down.
    encodings: [Encoding; 3],
    renormalize: bool,
    scales: bool,
    /// Whether it normalizes its input and adds to it in place.
    residual: bool,
}

/// Few and many experts, in mixed encodings, under even, crowded, tied and faulty routing.
pub fn experts(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(9);
    let plain = |shape, width, encodings| Mixture {
        shape,
        width,
        encodings,
        renormalize: true,
        scales: false,
        residual: false,
    };
    let shape = ExpertShape::new;
    let biased = ExpertShape { biases: true, activation: CLAMPED, ..shape(32, 4, 96) };
    let shared = ExpertShape { shared: Some((160, INT8)), ..shape(512, 10, 32) };
    let gelu = ExpertShape { activation: Activation::Gelu, ..shape(4, 2, 704) };
    let floats = ExpertShape { biases: true, shared: Some((256, TWO_LEVEL4)), ..shape(4, 4, 96) };
    let mixtures = [
        Mixture {
            renormalize: false,
            ..plain(shape(4, 1, 256), 256, [TWO_LEVEL4, TWO_LEVEL4, TWO_LEVEL6])
        },
        Mixture { scales: true, ..plain(gelu, 256, [TWO_LEVEL4, TWO_LEVEL6, INT5]) },
        Mixture { residual: true, ..plain(biased, 160, [FP4; 3]) },
        Mixture { renormalize: false, scales: true, ..plain(shape(128, 8, 96), 64, [BF16; 3]) },
        Mixture { residual: true, ..plain(shared, 64, [INT8; 3]) },
        plain(floats, 256, [F16, INT8, F32]),
    ];
    // An expert is two products in a row, whose errors add in quadrature.
    check(device, tolerance * SQRT_2, mixtures.map(|mixture| mixture.case(seeded)));
}

impl Mixture {
    fn case(self, seeded: &mut Seeded) -> Case {
        let Self { shape, width, residual, .. } = self;
        let ExpertShape { count, chosen, inner_width, biases, activation, .. } = shape;
        let table = scores(shape, seeded);
        // The table's rows are small, so that they hide no error when they are added to.
        let mut chain = Chain::new(Matrix::random(
            table.rows,
            width,
            F32,
            if residual { 0.01 } else { 1.0 },
            0,
        ));
        let scores = chain.look_up(table, 1.0);
        let scales = self.scales.then(|| seeded.norm(count).weight);
        let op = |input, output| {
            Op::Experts(Box::new(Experts {
                input,
                norm: residual.then(|| seeded.norm(width)),
                scores,
                routing: Routing { experts: count, chosen, renormalize: self.renormalize, scales },
                routed: seeded.experts(count, width, inner_width, self.encodings, biases),
                shared: shape.shared.map(|(inner, encoding)| {
                    seeded.experts(1, width, inner, [encoding; 3], biases)
                }),
                activation,
                output,
                accumulate: residual,
            }))
        };
        let chain = if residual { chain.back(op) } else { chain.then(width, op) };
        let magnitudes = if residual { &[1.0, 300.0, 1e-3] } else { &[1.0][..] };
        Case { magnitudes, residual, batches: batches(), ..chain.select().case() }
    }
}

/// For each token id, the router's scores.
fn scores(shape: ExpertShape, seeded: &mut Seeded) -> Matrix {
    let ExpertShape { count, chosen, .. } = shape;
    let width = count + usize::from(shape.shared.is_some());
    let rows = (0..POISONED.first + POISONED.count).flat_map(|id| {
        let mut row = seeded.floats(width, 1.0);
        let routed = &mut row[..count];
        let mut favour = |first: usize| {
            (first..first + chosen).for_each(|expert| routed[expert % count] += 7.0);
        };
        match id {
            // Far from zero, a softmax must subtract its largest score.
            _ if id < TIED.first => {
                routed.iter_mut().for_each(|x| *x += [0.0, 100.0, -100.0][id % 3])
            }
            // Zeros of both signs are equal too.
            _ if id == TIED.first => routed.iter_mut().for_each(|x| *x *= 0.0),
            _ if id < SPREAD.first => routed.iter_mut().for_each(|x| *x = x.round().min(1.0)),
            _ if id < CROWDED.first => favour(id * chosen),
            _ if id < POISONED.first => favour(count - chosen),
            _ => routed[id % count] = [f32::NAN, -f32::NAN, f32::INFINITY][id % 3],
        }
        row
    });
    Matrix::from_f32(width, rows.collect())
}

fn batches() -> Vec<Batch> {
    let mut batches = vec![
        vec![prompt(1).of(UNEVEN)],
        vec![generated(1).of(UNEVEN)],
        vec![generated(1).of(UNEVEN); 3],
        vec![generated(1).of(CROWDED); 9],
        vec![generated(1).of(UNEVEN); 33],
        vec![prompt(16).of(TIED), generated(16).of(TIED)],
        vec![prompt(70).of(UNEVEN), generated(2).of(UNEVEN)],
    ];
    for ids in [SPREAD, CROWDED] {
        batches.push(vec![prompt(45).of(ids).unscored(), prompt(255).of(ids)]);
        batches.push(vec![generated(4).of(ids); 64]);
    }
    for share in [prompt, generated] {
        let (sound, poisoned) = (share(2).of(UNEVEN), share(1).of(POISONED).faulty());
        batches.push(vec![sound, poisoned, poisoned, poisoned, sound]);
    }
    batches
}
