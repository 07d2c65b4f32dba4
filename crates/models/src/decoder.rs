//! The blocks that families are made of. Each reads the residual stream and adds to it.

use volano_checkpoint::{Checkpoint, CheckpointError, Config, ROTARY_DIVISORS};
use volano_program::{
    Activation, Attention, Embed, Linear, Matrix, Norm, Op, ProgramBuilder, Project, Select, Value,
    Weights,
};

use crate::{Model, ModelError, modules::Modules, rotary::Positions, settings::Settings};

/// What differs between families in a layer of attention.
#[derive(Clone, Copy, Default)]
pub(crate) struct AttentionOptions {
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each query and key head is normed.
    pub head_norms: bool,
    pub window: Option<usize>,
}

/// A program under construction, between its embedding and its head.
pub(crate) struct Decoder<'a> {
    pub settings: Settings,
    modules: Modules<'a>,
    positions: Positions,
    program: ProgramBuilder,
    head: Matrix,
    // All layers share these.
    residual: Value,
    qkv: Value,
    attended: Value,
    gated: Value,
}

impl<'a> Decoder<'a> {
    pub fn start(checkpoint: &'a Checkpoint, config: &Config) -> Result<Self, CheckpointError> {
        let settings = Settings::read(config)?;
        let Settings { vocabulary, width, heads, kv_heads, head_width, .. } = settings;
        let mut modules = Modules::new(checkpoint, settings.epsilon);
        let divisors = modules.optional(ROTARY_DIVISORS, head_width / 2)?;
        let positions = Positions::read(config, head_width, divisors)?;
        let [table, head] = modules.table_and_head([vocabulary, width], settings.tied)?;

        let mut program = ProgramBuilder::default();
        let residual = program.value(width);
        let qkv = program.value((heads + 2 * kv_heads) * head_width);
        let attended = program.value(heads * head_width);
        let gated = program.value(settings.mlp_width);
        program.push(Op::Embed(Embed { table, scale: 1.0, output: residual }));
        Ok(Self { settings, modules, positions, program, head, residual, qkv, attended, gated })
    }

    pub fn attention(
        &mut self,
        layer: usize,
        options: AttentionOptions,
    ) -> Result<(), CheckpointError> {
        let Settings { width, heads, kv_heads, head_width, .. } = self.settings;
        let name = |module: &str| format!("model.layers.{layer}.self_attn.{module}");
        let norm = self.modules.norm(&format!("model.layers.{layer}.input_layernorm"), width)?;
        let mut qkv = Vec::new();
        for (module, heads) in [("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)] {
            let shape = [heads * head_width, width];
            qkv.push(self.modules.linear(&name(module), shape, options.qkv_bias)?);
        }
        self.read(self.residual, norm, Weights::Stacked(qkv), self.qkv);

        let [query_norm, key_norm] = ["q_norm", "k_norm"].map(|module| {
            options.head_norms.then(|| self.modules.norm(&name(module), head_width)).transpose()
        });
        self.program.push(Op::Attention(Attention {
            query_norm: query_norm?,
            key_norm: key_norm?,
            scale: (head_width as f64).powf(-0.5) as f32,
            window: options.window,
            ..Attention::new(
                self.qkv,
                self.attended,
                heads,
                kv_heads,
                head_width,
                self.positions.rotary.clone(),
            )
        }));

        let shape = [width, heads * head_width];
        let output = self.modules.linear(&name("o_proj"), shape, options.output_bias)?;
        self.add(self.attended, output);
        Ok(())
    }

    pub fn gated_mlp(&mut self, layer: usize, bias: bool) -> Result<(), CheckpointError> {
        let Settings { width, mlp_width, .. } = self.settings;
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        let norm = self.modules.norm(&name("post_attention_layernorm"), width)?;
        let gate = self.modules.linear(&name("mlp.gate_proj"), [mlp_width, width], bias)?;
        let up = self.modules.linear(&name("mlp.up_proj"), [mlp_width, width], bias)?;
        let down = self.modules.linear(&name("mlp.down_proj"), [width, mlp_width], bias)?;
        let weights = Weights::Gated { gate, up, activation: Activation::Silu };
        self.read(self.residual, norm, weights, self.gated);
        self.add(self.gated, down);
        Ok(())
    }

    pub fn finish(mut self, family: &'static str) -> Result<Model, ModelError> {
        let selected = self.program.value(self.settings.width);
        let logits = self.program.value(self.settings.vocabulary);
        self.program.push(Op::Select(Select { input: self.residual, output: selected }));
        let norm = self.modules.norm("model.norm", self.settings.width)?;
        self.read(selected, norm, Weights::Stacked(vec![self.head.clone().into()]), logits);
        self.modules.finish()?;
        Ok(Model { program: self.program.finish()?, family, context: self.positions.context })
    }

    /// Norms a stream and projects it.
    fn read(&mut self, input: Value, norm: Norm, weights: Weights, output: Value) {
        let norm = Some(norm);
        self.program.push(Op::Project(Project { norm, ..Project::new(input, weights, output) }));
    }

    /// Projects a value onto the residual stream.
    fn add(&mut self, input: Value, linear: Linear) {
        let (weights, output) = (Weights::Stacked(vec![linear]), self.residual);
        let op = Project { accumulate: true, ..Project::new(input, weights, output) };
        self.program.push(Op::Project(op));
    }
}
