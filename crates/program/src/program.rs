//! A whole model as a list of ops whose shapes are known to agree.

use crate::op::{Problem, require};
use crate::{Attention, Drafter, Encoding, Keys, Norm, Op, PAGE_TOKENS, Value};

/// A model: ops that run in order and leave logits for the sampler.
#[derive(Clone, Debug)]
pub struct Program {
    widths: Vec<usize>,
    ops: Vec<Op>,
    logits: Value,
    token_ids: usize,
    embedding_width: usize,
    window: Option<usize>,
    is_recurrent: bool,
    drafter: Option<Drafter>,
}

impl Program {
    /// The same model, for which a device can make drafts. Its sequences keep the drafter's
    /// window and recurrent state too.
    #[must_use]
    pub fn with_drafter(self, drafter: Drafter) -> Self {
        let window = self.window.max(drafter.program().and_then(Self::window));
        let is_recurrent = self.is_recurrent || drafter.program().is_some_and(Self::is_recurrent);
        Self { drafter: Some(drafter), window, is_recurrent, ..self }
    }

    /// Where its drafts come from.
    pub fn drafter(&self) -> Option<&Drafter> {
        self.drafter.as_ref()
    }

    /// The elements of each [`Value`].
    pub fn widths(&self) -> &[usize] {
        &self.widths
    }

    /// An [`Op::Embed`] first, and one [`Op::Select`] after the last op that keeps state.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// The value that the sampler reads.
    pub fn logits(&self) -> Value {
        self.logits
    }

    /// What the last projection sees of each token: the selection's input, through this norm.
    pub fn hidden_state(&self) -> (Value, Option<&Norm>) {
        let select = self.ops.iter().find(|op| matches!(op, Op::Select(_)));
        let norm =
            if let Some(Op::Project(op)) = self.ops.last() { op.norm.as_ref() } else { None };
        (select.map_or(self.logits, |op| op.reads()[0]), norm)
    }

    /// How many logits a token has.
    pub fn vocabulary(&self) -> usize {
        self.widths[self.logits.0]
    }

    /// How many ids a step may feed in.
    pub fn token_ids(&self) -> usize {
        self.token_ids
    }

    /// The elements of a token's embedding.
    pub fn embedding_width(&self) -> usize {
        self.embedding_width
    }

    /// The widest window of any attention that has one.
    pub fn window(&self) -> Option<usize> {
        self.window
    }

    /// Whether sequences have state outside their pages.
    pub fn is_recurrent(&self) -> bool {
        self.is_recurrent
    }

    /// Where prompts may be cut. Recurrent ops read them in chunks at absolute positions.
    pub fn prompt_alignment(&self) -> usize {
        if self.is_recurrent { PAGE_TOKENS } else { 1 }
    }
}

/// Ops do not fit together.
#[derive(Debug, thiserror::Error)]
#[error("op {index} ({op}) is malformed: {problem}")]
pub struct ProgramError {
    /// Its place in the program.
    pub index: usize,
    /// Its description.
    pub op: String,
    /// The rule that it breaks.
    pub problem: &'static str,
}

/// Collects ops, and checks them so that back ends need not.
#[derive(Debug, Default)]
pub struct ProgramBuilder {
    widths: Vec<usize>,
    ops: Vec<Op>,
}

impl ProgramBuilder {
    /// A new value. Each costs memory, so layers should share theirs.
    pub fn value(&mut self, width: usize) -> Value {
        self.widths.push(width);
        Value(self.widths.len() - 1)
    }

    /// Appends an op, and returns its index.
    pub fn push(&mut self, op: Op) -> usize {
        self.ops.push(op);
        self.ops.len() - 1
    }

    /// Ends the program. The output of its last op is the logits.
    pub fn finish(self) -> Result<Program, ProgramError> {
        let error = |index: usize, problem| ProgramError {
            index,
            op: self.ops.get(index).map_or("missing".to_owned(), Op::to_string),
            problem,
        };
        let (Some(Op::Embed(embed)), Some(last)) = (self.ops.first(), self.ops.last()) else {
            return Err(error(0, "a program starts by embedding"));
        };
        let mut written = Vec::new();
        let mut selected = false;
        for (index, op) in self.ops.iter().enumerate() {
            if !op.reads().iter().all(|value| written.contains(value)) {
                return Err(error(index, "it reads a value that holds nothing yet"));
            }
            if selected && !matches!(op, Op::Project(_) | Op::Permute(_)) {
                return Err(error(index, "only projections may follow the selection"));
            }
            self.check(index, op).map_err(|problem| error(index, problem))?;
            if matches!(op, Op::Select(_)) {
                selected = true;
                written.clear();
            }
            if !written.contains(&op.output()) {
                written.push(op.output());
            }
        }
        if !selected {
            return Err(error(self.ops.len() - 1, "no selection comes before it"));
        }
        let tables = self.ops.iter().filter(|op| matches!(op, Op::Embed(_))).flat_map(Op::matrices);
        Ok(Program {
            logits: last.output(),
            token_ids: tables.map(|table| table.rows).min().unwrap_or(0),
            embedding_width: embed.table.columns,
            window: self.ops.iter().filter_map(|op| attention(op)?.window).max(),
            is_recurrent: self.ops.iter().any(|op| matches!(op, Op::DeltaNet(_))),
            drafter: None,
            widths: self.widths,
            ops: self.ops,
        })
    }

    fn check(&self, index: usize, op: &Op) -> Result<(), Problem> {
        for matrix in op.matrices() {
            require(matrix.rows > 0 && matrix.columns > 0, "a matrix is empty")?;
            if let Encoding::Grouped(grouped) = matrix.encoding {
                require(grouped.is_valid(), "a matrix has an impossible encoding")?;
                require(
                    matrix.columns.is_multiple_of(grouped.block()),
                    "a row ends inside a block",
                )?;
            }
        }
        if let Some(reader @ Attention { keys: Keys::SharedWith(owner), .. }) = attention(op) {
            let cache = |op: &Attention| (op.kv_heads, op.head_width, op.window);
            let owner =
                self.ops[..index].get(*owner).and_then(attention).filter(|owner| owner.has_cache());
            require(
                owner.map(cache) == Some(cache(reader)),
                "the cache that it shares has another shape",
            )?;
        }
        // The value that an op reads whole comes first.
        let overwrites = !matches!(op, Op::Mix(_)) && op.reads().first() == Some(&op.output());
        require(
            !overwrites && !matches!(op, Op::Gate(gate) if gate.up == gate.output),
            "it overwrites its input",
        )?;
        let width = self.widths.get(op.output().0).ok_or("it has no output")?;
        require(op.shape().check(&self.widths)? == *width, "its output has another width")
    }
}

fn attention(op: &Op) -> Option<&Attention> {
    if let Op::Attention(op) = op { Some(op) } else { None }
}
