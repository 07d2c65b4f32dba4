//! Turns each op into calls of shaders.

mod attention;
mod elementwise;
mod experts;
mod product;
mod recurrent;

use std::collections::HashMap;

use volano_program::{Norm, Op, Program, Value};

use crate::call::{Call, Stored};
use crate::chain::{Context, Role, Task};
use crate::resources::{BufferId, CallId, Resources};
pub(crate) use experts::Seats;

/// Why an op cannot be run.
type Refusal = String;

pub(crate) struct Lowering<'a> {
    program: &'a Program,
    context: Context<'a>,
    values: &'a [Stored],
    resources: &'a mut Resources,
    pub state_copies: Vec<CallId>,
    /// By the index of their op.
    caches: HashMap<usize, [BufferId; 2]>,
    /// What the workspace for operands holds at this point.
    prepared: Option<Prepared>,
    /// The op at hand, the most prompt and generated tokens that it sees, and its tasks so far.
    index: usize,
    prompt_tokens: usize,
    generated_tokens: usize,
    tasks: Vec<Task>,
}

struct Prepared {
    operand: BufferId,
    value: BufferId,
    norm: Option<Norm>,
}

impl<'a> Lowering<'a> {
    pub fn new(
        program: &'a Program,
        context: Context<'a>,
        values: &'a [Stored],
        resources: &'a mut Resources,
    ) -> Self {
        Self {
            program,
            context,
            values,
            resources,
            state_copies: Vec::new(),
            caches: HashMap::new(),
            prepared: None,
            index: 0,
            prompt_tokens: 0,
            generated_tokens: 0,
            tasks: Vec::new(),
        }
    }

    /// The tasks of the next op, for so many prompt and generated `tokens`.
    pub fn lower(&mut self, index: usize, tokens: [usize; 2]) -> Result<Vec<Task>, Refusal> {
        (self.index, [self.prompt_tokens, self.generated_tokens]) = (index, tokens);
        match &self.program.ops()[index] {
            Op::Project(op) => self.project(op, self.value(op.input), self.value(op.output)),
            Op::Gate(op) => self.gate(op),
            Op::Attention(op) => self.attention(op)?,
            Op::Experts(op) => self.experts(op)?,
            Op::DeltaNet(op) => self.delta_net(op)?,
            Op::Infuse(op) => self.infuse(op),
            Op::Ngrams(op) => self.ngrams(op),
            Op::Embed(op) => self.embed(op),
            Op::StandIn(op) => self.stand_in(op),
            Op::Mix(op) => self.mix(op),
            Op::Permute(op) => self.permute(op),
            Op::Select(op) => self.select(op),
            Op::Normalize(op) => self.normalize(op),
            Op::Adjust(op) => self.adjust(op),
            Op::Blend(op) => self.blend(op),
            Op::Spread(op) => self.spread(op),
            Op::Pixels(op) => self.pixels(op),
            Op::Locate(op) => self.locate(op),
            Op::Pool(op) => self.pool(op),
        }
        Ok(std::mem::take(&mut self.tasks))
    }

    fn value(&self, value: Value) -> Stored {
        self.values[value.0]
    }

    /// The most in a pass of either kind.
    fn tokens(&self) -> usize {
        self.prompt_tokens.max(self.generated_tokens)
    }

    fn is_tower(&self) -> bool {
        matches!(self.context.role, Role::Tower { .. })
    }

    /// A call that reads the places of its tokens.
    fn placed(&self, name: &'static str) -> Call {
        Call::new(name).reads("places", self.context.step)
    }

    fn push(&mut self, call: Call) {
        self.prepared.take_if(|it| call.overwrites(it.operand) || call.overwrites(it.value));
        self.tasks.push(Task::Call(self.resources.call(call)));
    }
}

fn refuse_over(what: &str, size: usize, limit: usize) -> Result<(), Refusal> {
    if size > limit {
        Err(format!("it has {size} {what}, and the limit is {limit}"))
    } else {
        Ok(())
    }
}
