//! A program, lowered for one chip.

use volano_program::{BackendError, Capacity, Kind, Op, Program, Value};

use crate::launch::Launch;
use crate::records::{Place, Slot};
use crate::resources::{Address, Region, Resources};
use crate::sampler::Sampler;
use crate::values::{self, Stored};
use crate::{Chip, ops, staging};

/// The sizes of the blocks in which operands hold tokens. Each has its own projection kernel.
pub(crate) const TOKEN_BLOCKS: [usize; 5] = [8, 16, 32, 64, 128];

/// One run of ops over tokens of one kind.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pass {
    pub kind: Kind,
    pub tokens: usize,
    /// Where its places start in the step.
    pub first_place: usize,
    /// Where the step's rows start, in bytes, and how many there are. Prompt passes use them.
    pub rows: (usize, usize),
    /// Whether each token is of a different sequence.
    pub is_disjoint: bool,
}

impl Pass {
    /// Larger passes of generated tokens are padded, so that few graphs serve all sizes.
    pub fn padded(tokens: usize) -> usize {
        if tokens <= 8 { tokens } else { tokens.next_multiple_of(8) }
    }

    pub fn generated(tokens: usize, is_disjoint: bool) -> Self {
        Self {
            kind: Kind::Generated,
            tokens: Self::padded(tokens),
            first_place: 0,
            rows: (0, 0),
            is_disjoint,
        }
    }

    pub fn token_block(&self) -> usize {
        token_block(self.tokens)
    }
}

pub(crate) fn token_block(tokens: usize) -> usize {
    TOKEN_BLOCKS
        .into_iter()
        .find(|&block| block >= tokens)
        .unwrap_or(TOKEN_BLOCKS[TOKEN_BLOCKS.len() - 1])
}

/// An op with its kernels and memory chosen.
pub(crate) trait Lowered: Send {
    fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>);
}

/// What lowering an op needs to know, and where it notes what it needs.
pub(crate) struct Lowering<'a> {
    pub chip: Chip,
    pub resources: &'a mut Resources,
    pub values: &'a [Stored],
    pub tables: Tables,
    /// The most tokens in a pass of either kind, and in one of generated tokens.
    pub tokens: usize,
    pub generated_tokens: usize,
}

impl Lowering<'_> {
    pub fn value(&self, value: Value) -> Stored {
        self.values[value.0]
    }
}

/// The token loop's memory on the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tables {
    pub step: Address,
    pub slots: Address,
    /// The vectors that replace embeddings.
    pub stand_ins: Address,
}

impl Tables {
    pub fn places(self, pass: &Pass) -> Address {
        self.step.plus(pass.first_place * size_of::<Place>())
    }
}

pub(crate) struct Plan {
    pub resources: Resources,
    pub tables: Tables,
    pub sampler: Sampler,
    pub logits: Stored,
    /// One for each op of the program.
    pub ops: Vec<Box<dyn Lowered>>,
    /// The ops from here on see only the selected tokens.
    pub head: usize,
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
        let tables = Tables {
            step: resources.region(Region::Scratch(staging::largest_step(capacity))),
            slots: resources.region(Region::Scratch(capacity.slots * size_of::<Slot>())),
            stand_ins: resources.region(Region::Scratch(Stored::bytes(
                program.embedding_width(),
                false,
                capacity.prompt_tokens + generated_tokens,
            ))),
        };
        let mut lowering = Lowering {
            chip,
            resources: &mut resources,
            values: &values,
            tables,
            tokens: 0,
            generated_tokens,
        };
        let mut lowered = Vec::new();
        for (index, op) in program.ops().iter().enumerate() {
            lowering.tokens = tokens(index);
            lowered.push(ops::lower(op, &mut lowering).map_err(|reason| {
                BackendError::Unsupported {
                    device: "the CUDA back end".to_owned(),
                    op: op.name(),
                    reason,
                }
            })?);
        }
        let sampler = Sampler::new(program, capacity, &mut lowering);
        Ok(Self {
            resources,
            tables,
            sampler,
            logits: values[program.logits().0],
            ops: lowered,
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
        let head = Pass::generated(outputs, false);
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
