//! What every kernel that reads the heads of an [`Attention`] is given.

use std::f32::consts::LOG2_E;

use volano_program::Attention;

use super::Lowering;
use crate::compiler::Kernel;
use crate::launch::{Argument, Launch, arguments};
use crate::resources::Address;
use crate::{pass::Pass, plan::Tables};

/// A warp keeps the sums of this many elements of a head in registers.
pub(super) const WIDEST_PART: usize = 256;
pub(super) const WIDEST_HEAD: usize = 2 * WIDEST_PART;
/// Queries that a warp multiplies at once.
pub(super) const WARP_QUERIES: usize = 16;

/// The kernels' `Layer`.
pub(super) struct Heads {
    pub tables: Tables,
    pub input: Address,
    pub cache: Option<Address>,
    constants: [Argument; 13],
}

impl Heads {
    pub fn new(op: &Attention, cache: Option<Address>, lowering: &mut Lowering<'_>) -> Self {
        let input = lowering.value(op.input);
        let [query, key, value] =
            [&op.query_norm, &op.key_norm, &op.value_norm].map(|norm| lowering.norm(norm.as_ref()));
        let resources = &mut *lowering.resources;
        let sinks = op.sinks.as_ref().map(|sinks| {
            resources.floats(&sinks.iter().map(|sink| sink * LOG2_E).collect::<Vec<_>>())
        });
        let axes = op.rotary.axes.iter().map(|&axis| f32::from(axis));
        let frequencies: Vec<_> = op.rotary.frequencies.iter().copied().chain(axes).collect();
        let constants = arguments![
            resources.floats(&frequencies),
            sinks,
            query[0],
            key[0],
            value[0],
            query[1],
            key[1],
            value[1],
            op.rotary.magnitude,
            op.scale * LOG2_E,
            input.stride(),
            op.window.unwrap_or(usize::MAX),
            0,
        ];
        Self { tables: lowering.tables, input: input.address, cache, constants }
    }

    /// Adds it to a launch.
    pub fn given_to(&self, launch: Launch, pass: &Pass) -> Launch {
        let Tables { step, slots, .. } = self.tables;
        let tables = arguments![self.input, self.cache, self.tables.places(pass), step, slots];
        launch.with(tables).with(self.constants)
    }
}

/// The halves of a padded head, in bytes.
pub(super) fn head_bytes(op: &Attention) -> usize {
    2 * op.head_width.next_multiple_of(64)
}

pub(super) fn parts(op: &Attention) -> usize {
    op.head_width.div_ceil(WIDEST_PART)
}

pub(super) fn shaped(kernel: Kernel, op: &Attention) -> Kernel {
    let [keys, values, gates] = op.heads_before();
    let kernel = kernel
        .with("HEADS", op.heads)
        .with("KV_HEADS", op.kv_heads)
        .with("HEAD_WIDTH", op.head_width);
    let kernel = kernel.with("KEYS_AT", keys).with("VALUES_AT", values).with("GATES_AT", gates);
    let kernel = kernel.with("PARTS", parts(op)).with("ROTARY_PAIRS", op.rotary.frequencies.len());
    kernel
        .with("HAS_AXES", (!op.rotary.axes.is_empty()).into())
        .with("WINDOWED", op.window.is_some().into())
        .with("HAS_CACHE", op.has_cache().into())
        .with("GATED", op.gated.into())
}
