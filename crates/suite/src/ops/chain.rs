//! Small programs around one op.

use volano_program::{
    Embed, Linear, Matrix, Norm, Op, Program, ProgramBuilder, Project, Select, Value, Weights,
};

use super::Case;
use crate::seeded::F32;

/// Builds a program in which each op reads the output of the one before.
pub struct Chain {
    builder: ProgramBuilder,
    embedding: (Value, usize),
    last: Value,
    width: usize,
}

impl Chain {
    pub fn new(table: Matrix) -> Self {
        Self::scaled(table, 1.0)
    }

    pub fn scaled(table: Matrix, scale: f32) -> Self {
        let mut builder = ProgramBuilder::default();
        let width = table.columns;
        let last = builder.value(width);
        builder.push(Op::Embed(Embed { table, scale, output: last }));
        Self { builder, embedding: (last, width), last, width }
    }

    /// Starts from a small table of floats.
    pub fn plain(width: usize) -> Self {
        Self::new(Matrix::random(7, width, F32, 1.0, 0))
    }

    /// A second table's rows, beside the chain.
    pub fn look_up(&mut self, table: Matrix, scale: f32) -> Value {
        self.beside(table.columns, |output| Op::Embed(Embed { table, scale, output }))
    }

    /// The output of an op that reads no value, beside the chain.
    pub fn beside(&mut self, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let output = self.builder.value(width);
        self.builder.push(op(output));
        output
    }

    /// Adds an op from the last value to a new one of this width.
    pub fn then(mut self, width: usize, op: impl FnOnce(Value, Value) -> Op) -> Self {
        let output = self.builder.value(width);
        self.builder.push(op(self.last, output));
        Self { last: output, width, ..self }
    }

    /// Adds an op from the last value to the embedding.
    pub fn back(mut self, op: impl FnOnce(Value, Value) -> Op) -> Self {
        let (last, width) = self.embedding;
        self.builder.push(op(self.last, last));
        Self { last, width, ..self }
    }

    pub fn project(self, norm: Option<Norm>, weights: Weights) -> Self {
        self.then(weights.width(), |input, output| {
            Op::Project(Project { norm, ..Project::new(input, weights, output) })
        })
    }

    pub fn add_to_embedding(self, linear: Linear) -> Self {
        let weights = Weights::Stacked(vec![linear]);
        self.back(|input, output| {
            Op::Project(Project { accumulate: true, ..Project::new(input, weights, output) })
        })
    }

    pub fn select(self) -> Self {
        let width = self.width;
        self.then(width, |input, output| Op::Select(Select { input, output }))
    }

    pub fn program(self) -> Program {
        self.builder.finish().expect("a chain's shapes fit")
    }

    pub(super) fn case(self) -> Case {
        Case::new(self.program())
    }
}
