//! Turns a [`Decoder`] into ops.

use volano_program::{
    Activation, Attention, DeltaNet, Embed, Encoding, Experts, Linear, Norm, Op, Program,
    ProgramBuilder, Project, Routing, Select, Value, Weights,
};

use super::{Decoder, DeltaShape, ExpertShape};
use crate::seeded::{F32, Seeded, rotary};

/// The deviation of the logits: wide enough to have favourites, narrow enough for draws to vary.
const LOGIT_DEVIATION: f32 = 2.0;

impl Decoder {
    /// Builds the model. Its weights are made as they are read.
    ///
    /// # Panics
    /// If the shapes do not fit each other or the encoding.
    pub fn program(&self) -> Program {
        let mut builder = ProgramBuilder::default();
        let [residual, selected] = [self.width; 2].map(|width| builder.value(width));
        let seeded = Seeded::new(self.seed);
        let mut model = Model { shape: *self, seeded, builder, residual, scratch: Vec::new() };
        let head_encoding = self.head_encoding.unwrap_or(self.encoding);
        let by_token = |seeded: &mut Seeded, encoding| {
            seeded.matrix(self.vocabulary, self.width, encoding, LOGIT_DEVIATION)
        };

        let table =
            by_token(&mut model.seeded, if self.tied { head_encoding } else { self.encoding });
        model.builder.push(Op::Embed(Embed { table: table.clone(), scale: 1.0, output: residual }));
        for layer in 1..=self.layers {
            match self.delta_net.filter(|shape| !layer.is_multiple_of(shape.attention_every)) {
                Some(shape) => model.delta_net(shape),
                None => model.attention(layer),
            }
            match self.experts {
                Some(shape) => model.experts(shape),
                None => model.feed_forward(),
            }
        }
        model.builder.push(Op::Select(Select { input: residual, output: selected }));
        model.residual = selected;
        let own_head = by_token(&mut model.seeded, head_encoding);
        let head = if self.tied { table } else { own_head };
        model.read("logits", Weights::Stacked(vec![head.into()]));
        model.builder.finish().expect("a decoder's shapes fit")
    }
}

/// A program under construction.
struct Model {
    shape: Decoder,
    seeded: Seeded,
    builder: ProgramBuilder,
    residual: Value,
    /// The values that layers share, by their role.
    scratch: Vec<(&'static str, Value)>,
}

impl Model {
    fn attention(&mut self, layer: usize) {
        let shape @ Decoder { heads, kv_heads, head_width, .. } = self.shape;
        let sets =
            [heads, kv_heads, kv_heads].into_iter().chain(shape.gated_attention.then_some(heads));
        let parts = sets
            .map(|heads| self.linear(heads * head_width, shape.encoding, shape.biases))
            .collect();
        let input = self.read("heads", Weights::Stacked(parts));
        let output = self.value("attended", heads * head_width);
        self.builder.push(Op::Attention(Attention {
            query_norm: shape.qk_norms.then(|| self.seeded.norm(head_width)),
            key_norm: shape.qk_norms.then(|| self.seeded.norm(head_width)),
            window: shape.window.filter(|_| !shape.alternating_windows || layer % 2 == 1),
            sinks: shape.sinks.then(|| self.seeded.floats(heads, 2.0)),
            gated: shape.gated_attention,
            ..Attention::new(input, output, heads, kv_heads, head_width, rotary(head_width))
        }));
        self.add(output, heads * head_width, shape.encoding);
    }

    fn delta_net(&mut self, shape: DeltaShape) {
        let DeltaShape { key_heads, value_heads, key_width, value_width, .. } = shape;
        let op = self.seeded.delta_net([key_heads, value_heads], [key_width, value_width]);
        let (width, encoding) = (value_heads * value_width, self.shape.encoding);
        let parts = [op.channels(), width, value_heads, value_heads]
            .map(|rows| self.linear(rows, encoding, false));
        let input = self.read("channels", Weights::Stacked(parts.into()));
        let output = self.value("recalled", width);
        self.builder.push(Op::DeltaNet(DeltaNet { input, output, ..op }));
        self.add(output, width, encoding);
    }

    fn feed_forward(&mut self) {
        let (inner, [gate, up, down]) = (self.shape.feed_forward, self.encodings(None));
        let [gate, up] = [gate, up].map(|encoding| self.linear(inner, encoding, false));
        let hidden = self.read("hidden", Weights::Gated { gate, up, activation: Activation::Silu });
        self.add(hidden, inner, down);
    }

    fn experts(&mut self, shape: ExpertShape) {
        let ExpertShape { count, chosen, inner_width, shared, biases, activation, .. } = shape;
        let (width, encodings) = (self.shape.width, self.encodings(shape.encoding));
        let router = self.linear(count + usize::from(shared.is_some()), F32, biases);
        let norm = self.seeded.norm(width);
        let scores = self.read_through(norm.clone(), "scores", Weights::Stacked(vec![router]));
        self.builder.push(Op::Experts(Box::new(Experts {
            input: self.residual,
            norm: Some(norm),
            scores,
            routing: Routing { experts: count, chosen, renormalize: true, scales: None },
            routed: self.seeded.experts(count, width, inner_width, encodings, biases),
            shared: shared.map(|(inner, encoding)| {
                self.seeded.experts(1, width, inner, [encoding; 3], false)
            }),
            activation,
            output: self.residual,
            accumulate: true,
        })));
    }

    /// Those of gate, up and down.
    fn encodings(&self, own: Option<Encoding>) -> [Encoding; 3] {
        let Decoder { encoding, up_encoding, down_encoding, .. } = self.shape;
        [None, up_encoding, down_encoding].map(|special| special.or(own).unwrap_or(encoding))
    }

    fn linear(&mut self, rows: usize, encoding: Encoding, bias: bool) -> Linear {
        self.seeded.linear(rows, self.shape.width, encoding, bias)
    }

    fn value(&mut self, role: &'static str, width: usize) -> Value {
        if let Some(&(_, value)) = self.scratch.iter().find(|(other, _)| *other == role) {
            return value;
        }
        let value = self.builder.value(width);
        self.scratch.push((role, value));
        value
    }

    /// Projects the residual stream through a norm of its own.
    fn read(&mut self, role: &'static str, weights: Weights) -> Value {
        let norm = self.seeded.norm(self.shape.width);
        self.read_through(norm, role, weights)
    }

    fn read_through(&mut self, norm: Norm, role: &'static str, weights: Weights) -> Value {
        let output = self.value(role, weights.width());
        let op = Project { norm: Some(norm), ..Project::new(self.residual, weights, output) };
        self.builder.push(Op::Project(op));
        output
    }

    /// Adds a projection of `input` to the residual stream.
    fn add(&mut self, input: Value, columns: usize, encoding: Encoding) {
        let weights =
            Weights::Stacked(vec![self.seeded.linear(self.shape.width, columns, encoding, false)]);
        self.builder.push(Op::Project(Project {
            accumulate: true,
            ..Project::new(input, weights, self.residual)
        }));
    }
}
