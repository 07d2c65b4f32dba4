//! For each op: its kernels, their memory, and their launches.

mod attention;
mod delta_net;
mod elementwise;
mod experts;
mod geometry;
mod product;
mod project;

use std::collections::HashMap;

use volano_program::{Capacity, Norm, Op, Value};

use crate::launch::{Argument, Launch, arguments};
use crate::resources::{Address, Resources};
use crate::values::Stored;
use crate::{Chip, pass::Pass, plan::Tables};

/// An op with its kernels and memory chosen.
pub(crate) trait Lowered: Send {
    fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>);
}

/// An op of one launch.
impl<F: Fn(&Pass) -> Launch + Send> Lowered for F {
    fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>) {
        launches.push(self(pass));
    }
}

/// What lowering an op needs to know, and where it notes what it needs.
pub(crate) struct Lowering<'a> {
    pub chip: Chip,
    pub resources: &'a mut Resources,
    pub tables: Tables,
    values: &'a [Stored],
    slots: usize,
    /// The op in hand.
    index: usize,
    /// The most tokens that it sees in a pass of either kind, and in one of generated tokens.
    tokens: usize,
    generated_tokens: usize,
    /// The cache of each attention so far.
    caches: HashMap<usize, Address>,
    /// The state of the next recurrent op, in the first slot.
    next_state: Address,
}

impl<'a> Lowering<'a> {
    pub fn new(
        chip: Chip,
        resources: &'a mut Resources,
        values: &'a [Stored],
        tables: Tables,
        capacity: &Capacity,
    ) -> Self {
        Self {
            chip,
            resources,
            tables,
            values,
            slots: capacity.slots,
            index: 0,
            tokens: 0,
            generated_tokens: Pass::padded(capacity.outputs),
            caches: HashMap::new(),
            next_state: tables.states,
        }
    }

    /// The error says what about the op is beyond the kernels.
    pub fn lower(
        &mut self,
        index: usize,
        op: &Op,
        tokens: usize,
    ) -> Result<Box<dyn Lowered>, String> {
        (self.index, self.tokens) = (index, tokens);
        Ok(match op {
            Op::Embed(op) => Box::new(elementwise::embed(op, self)),
            Op::Project(op) => Box::new(project::Projection::new(op, self)),
            Op::Attention(op) => Box::new(attention::Layer::new(op, self)?),
            Op::DeltaNet(op) => Box::new(delta_net::Layer::new(op, self)?),
            Op::Experts(op) => Box::new(experts::Mixture::new(op, self)?),
            Op::Mix(op) => Box::new(elementwise::mix(op, self)),
            Op::Gate(op) => Box::new(elementwise::gate(op, self)),
            Op::Permute(op) => Box::new(elementwise::permute(op, self)),
            Op::Select(op) => Box::new(elementwise::select(op, self)),
            _ => return Err("it has no kernel".to_owned()),
        })
    }

    pub fn value(&self, value: Value) -> Stored {
        self.values[value.0]
    }

    /// A norm's weights, or null, and its epsilon.
    fn norm(&mut self, norm: Option<&Norm>) -> [Argument; 2] {
        arguments![
            norm.map(|norm| self.resources.floats(&norm.weight)),
            norm.map_or(0.0, |norm| norm.epsilon)
        ]
    }

    /// The kernels' `FloatInput`.
    fn float_input(&mut self, value: Value, norm: Option<&Norm>) -> [Argument; 4] {
        let (value, [weight, epsilon]) = (self.value(value), self.norm(norm));
        arguments![value.address, weight, epsilon, value.width]
    }
}

/// What an op keeps for each slot.
pub(crate) fn state_bytes(op: &Op) -> usize {
    if let Op::DeltaNet(op) = op { delta_net::state_bytes(op) } else { 0 }
}
