//! A program under construction, and the small steps that blocks are made of.

use std::{collections::HashMap, sync::Arc};

use volano_checkpoint::{Checkpoint, Config};
use volano_program::{
    Activation, Embed, Matrix, Mix, Norm, Op, Permute, Program, ProgramBuilder, Project, Select,
    Term, Value, Weights,
};

use crate::linear::{Stored, common_order};
use crate::settings::Settings;
use crate::{Model, ModelError, Result, families::Family, modules::Modules};

pub(crate) struct Decoder<'a> {
    pub family: Family,
    pub settings: Settings,
    pub modules: Modules<'a>,
    pub program: ProgramBuilder,
    /// The stream that runs through all layers.
    pub residual: Value,
    /// The longest sequence that the model was trained for.
    pub context: usize,
    pub draft_head: Option<Result<Program, Arc<ModelError>>>,
    table: Matrix,
    head: Stored,
    values: HashMap<(&'static str, usize), Value>,
}

/// What a block reads, and where its result goes.
#[derive(Clone)]
pub(crate) struct Branch {
    /// Applied to the residual stream on the way in.
    pub norm: Norm,
    /// If this is the residual stream, the result is added to it.
    pub output: Value,
}

impl<'a> Decoder<'a> {
    pub fn start(checkpoint: &'a Checkpoint, config: &Config, family: Family) -> Result<Self> {
        let settings = Settings::read(config)?;
        let epsilon = config.positive("rms_norm_eps")?.unwrap_or(1e-6_f64);
        let mut modules = Modules::new(checkpoint, epsilon as f32);
        let tied = config.flag("tie_word_embeddings")?;
        let (table, head) = modules.table_and_head([settings.vocabulary, settings.width], tied)?;
        let mut program = ProgramBuilder::default();
        let residual = program.value(settings.width);
        let (context, values) = (config.size("max_position_embeddings")?, HashMap::new());
        Ok(Self {
            family,
            settings,
            modules,
            program,
            residual,
            context,
            draft_head: None,
            table,
            head,
            values,
        })
    }

    /// An empty program over other `modules`, with the same embedding table and output head.
    pub fn beside(&self, modules: Modules<'a>) -> Self {
        let mut program = ProgramBuilder::default();
        let residual = program.value(self.settings.width);
        let (table, head, values) = (self.table.clone(), self.head.clone(), HashMap::new());
        Self { modules, program, residual, draft_head: None, table, head, values, ..*self }
    }

    /// Fills the residual stream.
    pub fn embed(&mut self, scale: f32) {
        self.embed_into(self.residual, scale);
    }

    pub fn embed_into(&mut self, output: Value, scale: f32) {
        self.program.push(Op::Embed(Embed { table: self.table.clone(), scale, output }));
    }

    /// A value that all layers share for one purpose.
    pub fn value(&mut self, purpose: &'static str, width: usize) -> Value {
        *self.values.entry((purpose, width)).or_insert_with(|| self.program.value(width))
    }

    /// One of a layer's norms of the residual stream.
    pub fn norm(&mut self, layer: usize, module: &str) -> Result<Norm> {
        self.modules.norm(&format!("layers.{layer}.{module}"), self.settings.width)
    }

    /// The usual branch, which reads through this norm and adds to the residual stream.
    pub fn branch(&mut self, layer: usize, norm: &str) -> Result<Branch> {
        Ok(Branch { norm: self.norm(layer, norm)?, output: self.residual })
    }

    /// Projects the residual stream by each of `parts`, into the value for this `purpose`.
    pub fn read(
        &mut self,
        norm: Option<Norm>,
        parts: Vec<Stored>,
        purpose: &'static str,
    ) -> Result<Value> {
        let output = self.value(purpose, parts.iter().map(|part| part.linear.matrix.rows).sum());
        let op = self.projection(self.residual, norm, parts, output)?;
        self.program.push(Op::Project(op));
        Ok(output)
    }

    /// Projects the residual stream by two layers, and joins them by an activation.
    pub fn read_gated(
        &mut self,
        norm: Norm,
        [gate, up]: [Stored; 2],
        activation: Activation,
    ) -> Result<Value> {
        let output = self.value("gated", up.linear.matrix.rows);
        let op =
            self.projection(self.residual, Some(norm), vec![gate.clone(), up.clone()], output)?;
        let weights = Weights::Gated { gate: gate.linear, up: up.linear, activation };
        self.program.push(Op::Project(Project { weights, ..op }));
        Ok(output)
    }

    /// Projects a block's result into the `output` of its [`Branch`].
    pub fn write(&mut self, input: Value, weights: Stored, output: Value) -> Result<()> {
        let op = self.projection(input, None, vec![weights], output)?;
        self.program.push(Op::Project(Project { accumulate: output == self.residual, ..op }));
        Ok(())
    }

    /// `output = scale * (norm(a) + norm(b))`.
    pub fn mix(&mut self, terms: [(Value, Option<Norm>); 2], scale: f32, output: Value) {
        let terms = terms.map(|(input, norm)| Term { input, norm, scale });
        self.program.push(Op::Mix(Mix { terms, output }));
    }

    /// Appends the final norm and the head.
    pub fn predict(&mut self, cap: Option<f32>) -> Result<()> {
        let selected = self.program.value(self.settings.width);
        let logits = self.program.value(self.settings.vocabulary);
        self.program.push(Op::Select(Select { input: self.residual, output: selected }));
        let norm = self.modules.norm("norm", self.settings.width)?;
        let head = self.projection(selected, Some(norm), vec![self.head.clone()], logits)?;
        self.program
            .push(Op::Project(Project { curve: cap.map(volano_program::Curve::Cap), ..head }));
        Ok(())
    }

    /// Ends the model's program.
    pub fn finish(mut self, config: &Config) -> Result<Model> {
        self.predict(config.positive("final_logit_softcapping")?.map(|cap: f64| cap as f32))?;
        let Self { family, context, draft_head, .. } = self;
        let (parameters, program) = (self.modules.finish()?, self.program.finish()?);
        Ok(Model { program, draft_head, vision: None, family: family.name, context, parameters })
    }

    /// If the weights' columns are out of order, this first puts the input in the same order.
    fn projection(
        &mut self,
        mut input: Value,
        mut norm: Option<Norm>,
        parts: Vec<Stored>,
        output: Value,
    ) -> Result<Project> {
        if let Some(order) = common_order(&parts)? {
            if let Some(norm) = &mut norm {
                norm.weight = order.iter().map(|&index| norm.weight[index as usize]).collect();
            }
            let permuted = self.value("permuted", order.len());
            self.program.push(Op::Permute(Permute { input, order, output: permuted }));
            input = permuted;
        }
        let weights = Weights::Stacked(parts.into_iter().map(|part| part.linear).collect());
        Ok(Project { norm, ..Project::new(input, weights, output) })
    }
}
