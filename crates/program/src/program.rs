//! A whole model as a list of ops whose shapes are known to agree.

use crate::{Attention, Encoding, Norm, Op, Project, Value, Weights};

/// A model: ops that run in order and leave logits for the sampler.
#[derive(Clone, Debug)]
pub struct Program {
    widths: Vec<usize>,
    ops: Vec<Op>,
    logits: Value,
    token_ids: usize,
    embedding_width: usize,
}

impl Program {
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

    /// Appends an op.
    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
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
            if selected && !matches!(op, Op::Project(_)) {
                return Err(error(index, "only projections may follow the selection"));
            }
            self.check(op).map_err(|problem| error(index, problem))?;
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
        let (logits, token_ids, embedding_width) =
            (last.output(), embed.table.rows, embed.table.columns);
        Ok(Program { widths: self.widths, ops: self.ops, logits, token_ids, embedding_width })
    }

    fn check(&self, op: &Op) -> Result<(), &'static str> {
        for matrix in op.matrices() {
            require(matrix.rows > 0 && matrix.columns > 0, "a matrix is empty")?;
            if let Encoding::Integer(integer) = matrix.encoding {
                require(
                    matrix.columns.is_multiple_of(integer.block()),
                    "a row ends inside a block",
                )?;
            }
        }
        let width = match op {
            Op::Embed(op) => op.table.columns,
            Op::Project(op) => self.check_project(op)?,
            Op::Attention(op) => self.check_attention(op)?,
            Op::Select(op) => self.widths[op.input.0],
        };
        require(op.reads().first() != Some(&op.output()), "it overwrites its input")?;
        require(self.widths.get(op.output().0) == Some(&width), "its output has another width")
    }

    fn check_project(&self, op: &Project) -> Result<usize, &'static str> {
        let width = self.widths[op.input.0];
        check_norm(op.norm.as_ref(), width)?;
        for part in op.weights.parts() {
            require(part.matrix.columns == width, "a matrix does not fit its input")?;
            let fits = part.bias.as_ref().is_none_or(|bias| bias.len() == part.matrix.rows);
            require(fits, "a bias does not fit its matrix")?;
        }
        if let Weights::Gated { gate, up, .. } = &op.weights {
            require(gate.matrix.rows == up.matrix.rows, "its gate does not fit")?;
        }
        require(op.weights.width() > 0, "it has no weights")?;
        Ok(op.weights.width())
    }

    fn check_attention(&self, op: &Attention) -> Result<usize, &'static str> {
        require(op.heads > 0 && op.head_width > 0, "it has no heads")?;
        require(op.heads.is_multiple_of(op.kv_heads), "its heads do not share key heads evenly")?;
        let elements =
            op.kv_heads.saturating_mul(2).saturating_add(op.heads).saturating_mul(op.head_width);
        require(self.widths[op.input.0] == elements, "its heads do not fit its input")?;
        require(2 * op.rotary.frequencies.len() <= op.head_width, "it rotates more than a head")?;
        require(op.window != Some(0), "its window is empty")?;
        check_norm(op.query_norm.as_ref(), op.head_width)?;
        check_norm(op.key_norm.as_ref(), op.head_width)?;
        Ok(op.heads * op.head_width)
    }
}

fn check_norm(norm: Option<&Norm>, width: usize) -> Result<(), &'static str> {
    require(norm.is_none_or(|norm| norm.weight.len() == width), "a norm does not fit its input")
}

fn require(holds: bool, problem: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(problem) }
}
