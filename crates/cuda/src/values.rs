//! Where a program's values live: as rows of floats, or as operands for the tensor cores.

use volano_program::{Op, Program, Value, Weights};

use crate::launch::{Argument, arguments};
use crate::plan::{Pass, TOKEN_BLOCKS};
use crate::resources::{Address, Region, Resources};
use crate::tiles::SPAN_COLUMNS;

/// What operands are multiplied by. Halves then reach 4 million, and stay precise down to 0.004.
pub(crate) const OPERAND_SCALE: f32 = 1.0 / 64.0;

/// A value in device memory. `kernels/value.cuh` describes its two forms.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stored {
    pub address: Address,
    pub width: usize,
    pub is_operand: bool,
}

impl Stored {
    /// The width with its padding, which stays zero.
    pub fn stride(self) -> usize {
        self.width.next_multiple_of(SPAN_COLUMNS)
    }

    pub fn bytes(width: usize, is_operand: bool, tokens: usize) -> usize {
        let stride = width.next_multiple_of(SPAN_COLUMNS);
        let largest_block = TOKEN_BLOCKS[TOKEN_BLOCKS.len() - 1];
        if is_operand {
            2 * stride * tokens.next_multiple_of(largest_block)
        } else {
            4 * stride * tokens
        }
    }

    /// The `Sink` through which a kernel writes it.
    pub fn sink(self, pass: &Pass, accumulate: bool) -> [Argument; 5] {
        let mode = if self.is_operand { 2 } else { usize::from(accumulate) };
        arguments![self.address, self.stride(), pass.tokens, pass.token_block(), mode]
    }
}

/// Allocates every value, for as many tokens as `tokens(op index)` says that its writers see.
pub(crate) fn store(
    program: &Program,
    resources: &mut Resources,
    tokens: impl Fn(usize) -> usize,
) -> Vec<Stored> {
    let values = program.widths().iter().enumerate().map(|(index, &width)| {
        let writers =
            program.ops().iter().enumerate().filter(|(_, op)| op.output() == Value(index));
        let tokens = writers.map(|(op, _)| tokens(op)).max().unwrap_or(0);
        let is_operand =
            width.is_multiple_of(SPAN_COLUMNS) && only_feeds_products(program, Value(index));
        let address = resources.region(Region::Scratch(Stored::bytes(width, is_operand, tokens)));
        Stored { address, width, is_operand }
    });
    values.collect()
}

/// Such a value is written as an operand straight away, which saves a kernel.
fn only_feeds_products(program: &Program, value: Value) -> bool {
    let writes_operands = |op: &Op| match op {
        Op::Attention(_) => true,
        Op::Project(op) => matches!(op.weights, Weights::Gated { .. }) && !op.accumulate,
        Op::Embed(_) | Op::Select(_) => false,
    };
    let reads_operands =
        |op: &Op| matches!(op, Op::Project(op) if op.norm.is_none() && op.input == value);
    value != program.logits()
        && program.ops().iter().all(|op| {
            (op.output() != value || writes_operands(op))
                && (!op.reads().contains(&value) || reads_operands(op))
        })
}
