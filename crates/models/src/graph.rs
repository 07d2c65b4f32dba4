//! Ops under construction, and the small steps that decoders and towers are both made of.

use std::{collections::HashMap, sync::Arc};

use volano_program::{
    Activation, Adjust, Curve, Mix, Norm, Normalize, Op, Permute, ProgramBuilder, Project, Select,
    Term, Value, Weights,
};

use crate::Result;
use crate::linear::{Stored, common_order};

/// The bounds of an [`Adjust`] that clamps nothing.
pub(crate) const UNBOUNDED: [f32; 2] = [f32::NEG_INFINITY, f32::INFINITY];

#[derive(Default)]
pub(crate) struct Graph {
    pub program: ProgramBuilder,
    widths: Vec<usize>,
    shared: HashMap<(&'static str, usize), Value>,
}

/// What a product reads: a value, perhaps through a norm.
#[derive(Clone)]
pub(crate) struct Input {
    pub value: Value,
    pub norm: Option<Norm>,
}

impl From<Value> for Input {
    fn from(value: Value) -> Self {
        Self { value, norm: None }
    }
}

impl Graph {
    /// Appends an op, and returns its index.
    pub fn push(&mut self, op: Op) -> usize {
        self.program.push(op)
    }

    /// A value that nothing else uses.
    pub fn own_value(&mut self, width: usize) -> Value {
        self.widths.push(width);
        self.program.value(width)
    }

    /// A value that all layers share for one purpose.
    pub fn value(&mut self, purpose: &'static str, width: usize) -> Value {
        let known = self.shared.get(&(purpose, width)).copied();
        let value = known.unwrap_or_else(|| self.own_value(width));
        *self.shared.entry((purpose, width)).or_insert(value)
    }

    pub fn width(&self, value: Value) -> usize {
        self.widths[value.0]
    }

    /// Appends ops that see other tokens than the rest, and so can share no values with them.
    pub fn apart<T>(&mut self, append: impl FnOnce(&mut Self) -> T) -> T {
        let others = std::mem::take(&mut self.shared);
        let result = append(self);
        self.shared = others;
        result
    }

    /// Keeps the tokens that need logits, which is all that later ops see.
    pub fn select(&mut self, input: Value) -> Value {
        self.shared.clear();
        let output = self.own_value(self.width(input));
        self.push(Op::Select(Select { input, output }));
        output
    }

    /// Projects by each of `parts`, into the value for this `purpose`.
    pub fn project(
        &mut self,
        input: impl Into<Input>,
        parts: Vec<Stored>,
        purpose: &'static str,
    ) -> Result<Value> {
        self.project_curved(input, parts, None, purpose)
    }

    pub fn project_curved(
        &mut self,
        input: impl Into<Input>,
        parts: Vec<Stored>,
        curve: Option<Curve>,
        purpose: &'static str,
    ) -> Result<Value> {
        let output = self.value(purpose, parts.iter().map(Stored::rows).sum());
        let op = self.product(input.into(), parts, output)?;
        self.push(Op::Project(Project { curve, ..op }));
        Ok(output)
    }

    /// Projects by two layers, and joins them by an activation.
    pub fn project_gated(
        &mut self,
        input: Input,
        [gate, up]: [Stored; 2],
        activation: Activation,
    ) -> Result<Value> {
        let output = self.value("gated", up.rows());
        let op = self.product(input, vec![gate.clone(), up.clone()], output)?;
        let weights = Weights::Gated { gate: gate.linear, up: up.linear, activation };
        self.push(Op::Project(Project { weights, ..op }));
        Ok(output)
    }

    /// Projects into a given `output`, or adds the product to it.
    pub fn project_into(
        &mut self,
        input: impl Into<Input>,
        weights: Stored,
        output: Value,
        accumulate: bool,
    ) -> Result<()> {
        let op = self.product(input.into(), vec![weights], output)?;
        self.push(Op::Project(Project { accumulate, ..op }));
        Ok(())
    }

    /// `output = scale * (norm(a) + norm(b))`.
    pub fn mix(&mut self, terms: [(Value, Option<Norm>); 2], scale: f32, output: Value) {
        let terms = terms.map(|(input, norm)| Term { input, norm, scale });
        self.push(Op::Mix(Mix { terms, output }));
    }

    /// Normalizes each `run` of elements. With a `bias` it is a layer norm.
    pub fn normalize(
        &mut self,
        input: Value,
        norm: Norm,
        run: usize,
        bias: Option<Vec<f32>>,
    ) -> Value {
        let (output, centered) = (self.value("normalized", self.width(input)), bias.is_some());
        self.push(Op::Normalize(Normalize { input, norm, run, centered, bias, output }));
        output
    }

    /// For a norm that the next op cannot fuse.
    pub fn apply_norm(&mut self, Input { value, norm }: Input, run: usize) -> Value {
        norm.map_or(value, |norm| self.normalize(value, norm, run, None))
    }

    pub fn adjust(
        &mut self,
        input: Value,
        settings: Vec<[f32; 4]>,
        purpose: &'static str,
    ) -> Value {
        let output = self.value(purpose, settings.len());
        self.push(Op::Adjust(Adjust { input, settings, output }));
        output
    }

    /// Takes the elements that `order` lists.
    pub fn gather(&mut self, input: Value, order: Arc<[u32]>, purpose: &'static str) -> Value {
        let output = self.value(purpose, order.len());
        self.push(Op::Permute(Permute { input, order, output }));
        output
    }

    /// Copies of `input`, one after another, to this `width`.
    pub fn repeat(&mut self, input: Value, width: usize, purpose: &'static str) -> Value {
        self.gather(input, (0..self.width(input) as u32).cycle().take(width).collect(), purpose)
    }

    /// `input` from the element `start` on, among zeros to this `width`.
    pub fn pad(
        &mut self,
        input: Value,
        start: usize,
        width: usize,
        purpose: &'static str,
    ) -> Value {
        let (own, [low, high]) = (start..start + self.width(input), UNBOUNDED);
        let order = (0..width).map(|index| (index.clamp(start, own.end - 1) - start) as u32);
        let stretched = self.gather(input, order.collect(), "stretched");
        let keep = |index| [f32::from(own.contains(&index)), 0.0, low, high];
        self.adjust(stretched, (0..width).map(keep).collect(), purpose)
    }

    /// Adds `input` to the elements of `output` from `start` on.
    pub fn add_at(&mut self, input: Value, start: usize, output: Value) {
        let padded = self.pad(input, start, self.width(output), "padded");
        self.mix([(output, None), (padded, None)], 1.0, output);
    }

    /// If the weights' columns are out of order, this first puts the input in the same order.
    fn product(&mut self, mut input: Input, parts: Vec<Stored>, output: Value) -> Result<Project> {
        if let Some(order) = common_order(&parts)? {
            if let Some(norm) = &mut input.norm {
                norm.weight = order.iter().map(|&index| norm.weight[index as usize]).collect();
            }
            input.value = self.gather(input.value, order, "permuted");
        }
        let weights = Weights::Stacked(parts.into_iter().map(|part| part.linear).collect());
        Ok(Project { norm: input.norm, ..Project::new(input.value, weights, output) })
    }
}
