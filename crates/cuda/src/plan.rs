//! A program, lowered for one chip.

use volano_program::{BackendError, Capacity, Kind, Op, Program};

use crate::launch::{Argument, Launch, arguments};
use crate::ops::{self, Lowered, Lowering};
use crate::pass::Pass;
use crate::records::{Place, Slot};
use crate::resources::{Address, Region, Resources};
use crate::sampler::Sampler;
use crate::values::{self, Form, Stored};
use crate::{Chip, staging};

/// The token loop's memory on the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tables {
    pub step: Address,
    pub slots: Address,
    /// The vectors that replace embeddings.
    pub stand_ins: Address,
    /// The recurrent state of each slot and snapshot, and its size.
    pub states: Address,
    pub state_bytes: usize,
}

impl Tables {
    pub fn places(self, pass: &Pass) -> Address {
        self.step.plus(pass.first_place * size_of::<Place>())
    }

    /// The kernels' `PromptRows`.
    pub fn prompt_rows(self, pass: &Pass) -> [Argument; 4] {
        arguments![self.step.plus(pass.rows_at), self.places(pass), pass.rows, pass.first_place]
    }
}

pub(crate) struct Plan {
    pub resources: Resources,
    pub tables: Tables,
    pub sampler: Sampler,
    pub logits: Stored,
    /// One for each op of the program.
    ops: Vec<Box<dyn Lowered>>,
    /// The ops from here on see only the selected tokens.
    head: usize,
}

impl Plan {
    pub fn new(program: &Program, capacity: &Capacity, chip: Chip) -> Result<Self, BackendError> {
        let mut resources = Resources::new();
        let select = program.ops().iter().position(|op| matches!(op, Op::Select(_))).unwrap_or(0);
        let generated_tokens = Pass::padded(capacity.outputs);
        let tokens = |op| {
            if op < select {
                capacity.prompt_tokens.max(generated_tokens)
            } else {
                generated_tokens
            }
        };
        let values = values::store(program, &mut resources, tokens);
        let state_bytes = program.ops().iter().map(ops::state_bytes).sum();
        let stand_in_bytes = Form::Floats
            .bytes(program.embedding_width(), capacity.prompt_tokens + generated_tokens);
        let tables = Tables {
            step: resources.region(Region::Scratch(staging::largest_step(capacity))),
            slots: resources.region(Region::Scratch(capacity.slots * size_of::<Slot>())),
            stand_ins: resources.region(Region::Scratch(stand_in_bytes)),
            states: resources.region(Region::States(state_bytes)),
            state_bytes,
        };

        let mut lowering = Lowering::new(chip, &mut resources, &values, tables, capacity);
        let ops = program.ops().iter().enumerate().map(|(index, op)| {
            lowering.lower(index, op, tokens(index)).map_err(|reason| BackendError::Unsupported {
                device: "the CUDA back end".to_owned(),
                op: op.name(),
                reason,
            })
        });
        let ops = ops.collect::<Result<_, _>>()?;
        let sampler = Sampler::new(program, capacity, &mut lowering);
        Ok(Self {
            resources,
            tables,
            sampler,
            logits: values[program.logits().0],
            ops,
            head: select + 1,
        })
    }

    /// The launches of the ops for which `wanted(index)` holds: the body for each of `passes`, and
    /// then the head for `outputs` tokens. The head's arithmetic is that of generated tokens.
    pub fn launches(
        &self,
        passes: &[Pass],
        outputs: usize,
        wanted: impl Fn(usize) -> bool,
    ) -> Vec<Launch> {
        let head = Pass::new(Kind::Generated, outputs);
        let bodies = passes.iter().map(|pass| (pass, 0..self.head));
        let mut launches = Vec::new();
        for (pass, ops) in
            bodies.chain([(&head, self.head..self.ops.len())]).filter(|(pass, _)| pass.tokens > 0)
        {
            ops.filter(|&op| wanted(op)).for_each(|op| self.ops[op].launch(pass, &mut launches));
        }
        launches
    }
}
