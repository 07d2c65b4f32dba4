//! Attention, with all that fuses into it.

use volano_program::{Attention, Device, Keys, Matrix, Op, Rotary, Value};

use super::{Case, Chain, batches, check};
use crate::seeded::{F32, Seeded, rotary, three_axes};

/// Attention in many shapes, over scattered pages, with contexts long enough to be split.
pub fn attention(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(4);
    let mut normed = |op: Attention| Attention {
        query_norm: Some(seeded.norm(op.head_width)),
        key_norm: Some(seeded.norm(op.head_width)),
        ..op
    };
    let partial = Rotary { magnitude: 1.2, ..rotary(32) };
    let ops = [
        (plain(9, 3, 64), 0),
        (normed(plain(8, 2, 128)), 0),
        (Attention { window: Some(37), ..plain(7, 1, 128) }, 0),
        (Attention { window: Some(150), scale: 0.2, ..plain(16, 1, 64) }, 0),
        (Attention { rotary: rotary(64), ..normed(plain(2, 2, 256)) }, 0),
        (Attention { rotary: partial, ..plain(4, 1, 80) }, 0),
        (plain(2, 1, 64), 2500),
        (Attention { window: Some(700), ..plain(3, 1, 128) }, 1000),
    ];
    check(device, tolerance, ops.map(|(op, depth)| case(start(op), depth)));
}

/// Sinks, gates, value norms, keys that are values, and caches that two ops share.
pub fn attention_variants(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(6);
    // From negligible, through a match for a long context, to beyond what f32 can exponentiate.
    let sinks = |heads| Some([6.0, -30.0, 2.0, 95.0, 0.0, 4.0, -1.0, 8.0][..heads].to_vec());
    let wide = Attention {
        keys: Keys::AlsoValues,
        query_norm: Some(seeded.norm(512)),
        key_norm: Some(seeded.norm(512)),
        value_norm: Some(seeded.norm(512)),
        rotary: rotary(128),
        ..plain(2, 1, 512)
    };
    let ops = [
        (Attention { sinks: sinks(8), window: Some(128), ..plain(8, 1, 64) }, 0),
        (Attention { sinks: sinks(3), gated: true, ..plain(3, 1, 64) }, 1000),
        (
            Attention {
                gated: true,
                value_norm: Some(seeded.norm(256)),
                window: Some(65),
                ..plain(4, 2, 256)
            },
            0,
        ),
        (wide, 0),
    ];
    let shared = [(None, false), (Some(64), true)].map(|(window, gated)| {
        let owner = Attention { window, ..plain(4, 2, 64) };
        let query_norm = Some(seeded.norm(64));
        let reader = Attention { keys: Keys::SharedWith(1), query_norm, gated, ..owner.clone() };
        let mut chain = start(owner);
        let input = chain.look_up(Matrix::random(7, input_width(&reader), F32, 1.0, 1), 1.0);
        case(
            chain.then(4 * 64, |_, output| Op::Attention(Attention { input, output, ..reader })),
            0,
        )
    });
    check(
        device,
        tolerance,
        ops.map(|(op, depth)| case(start(op), depth)).into_iter().chain(shared),
    );
}

/// Three axes, text that lags behind its positions, and images whose tokens see each other.
pub fn attention_with_images(device: &dyn Device, tolerance: f32) {
    let ops = [
        Attention { rotary: three_axes(128), ..plain(8, 2, 128) },
        Attention { rotary: three_axes(64), gated: true, ..plain(4, 1, 256) },
        Attention { both_ways: true, ..plain(4, 2, 64) },
        Attention { both_ways: true, window: Some(37), ..plain(2, 1, 256) },
    ];
    check(device, tolerance, ops.map(|op| Case { images: true, ..case(start(op), 0) }));
}

pub(super) fn plain(heads: usize, kv_heads: usize, head_width: usize) -> Attention {
    Attention::new(Value(0), Value(1), heads, kv_heads, head_width, rotary(head_width))
}

pub(super) fn input_width(op: &Attention) -> usize {
    op.indexer_start()
        + op.indexer.as_ref().map_or(0, |indexer| (indexer.heads + 1) * indexer.width)
}

pub(super) fn start(op: Attention) -> Chain {
    Chain::plain(input_width(&op)).then(op.heads * op.head_width, |input, output| {
        Op::Attention(Attention { input, output, ..op })
    })
}

fn case(chain: Chain, depth: usize) -> Case {
    Case { batches: batches::usual(depth), ..chain.select().case() }
}
