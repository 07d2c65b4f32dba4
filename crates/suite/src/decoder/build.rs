//! Turns a [`Decoder`] into ops.

use volano_program::{
    Activation, Attention, DeltaNet, Embed, Encoding, Experts, Linear, Norm, Op, Program,
    ProgramBuilder, Project, Routing, Select, StandIn, Value, Weights,
};

use super::{Decoder, DeltaShape, ExpertShape};
use crate::seeded::{F32, Seeded, rotary, three_axes};

/// The deviation of the logits: wide enough to have favourites, narrow enough for draws to vary.
const LOGIT_DEVIATION: f32 = 2.0;

impl Decoder {
    /// Builds the model. Its weights are made as they are read.
    ///
    /// # Panics
    /// If the shapes do not fit each other or the encoding.
    pub fn program(&self) -> Program {
        let mut builder = ProgramBuilder::default();
        let residual = builder.value(self.width);
        let seeded = Seeded::new(self.seed);
        let mut model = Model { shape: *self, seeded, builder, residual, scratch: Vec::new() };
        let head_encoding = self.head_encoding.unwrap_or(self.encoding);
        let by_token = |seeded: &mut Seeded, encoding| {
            seeded.matrix(self.vocabulary, self.width, encoding, LOGIT_DEVIATION)
        };

        let table =
            by_token(&mut model.seeded, if self.tied { head_encoding } else { self.encoding });
        model.builder.push(Op::Embed(Embed { table: table.clone(), scale: 1.0, output: residual }));
        self.streams.into_iter().for_each(|shape| model.repeat(shape));
        for layer in 1..=self.layers {
            self.streams.into_iter().filter(|_| layer == 2).for_each(|shape| model.ngrams(shape));
            match self.delta_net.filter(|shape| !layer.is_multiple_of(shape.attention_every)) {
                Some(shape) => model.delta_net(shape),
                None => model.attention(layer),
            }
            match self.experts {
                Some(shape) => model.experts(shape),
                None => model.feed_forward(),
            }
            if layer <= self.deep_stack {
                let (start, output) = (layer * self.width, model.residual);
                model.builder.push(Op::StandIn(StandIn { start, output, accumulate: true }));
            }
        }
        let selected =
            model.builder.value(self.width * self.streams.map_or(1, |shape| shape.count));
        model.builder.push(Op::Select(Select { input: model.residual, output: selected }));
        model.residual = selected;
        let own_head = by_token(&mut model.seeded, head_encoding);
        let head = if self.tied { table } else { own_head };
        model.read("logits", Weights::Stacked(vec![head.into()]));
        model.builder.finish().expect("a decoder's shapes fit")
    }
}

/// A program under construction.
pub(super) struct Model {
    pub shape: Decoder,
    pub seeded: Seeded,
    pub builder: ProgramBuilder,
    pub residual: Value,
    /// The values that layers share, by their role.
    scratch: Vec<(&'static str, Value)>,
}

impl Model {
    fn attention(&mut self, layer: usize) {
        let shape @ Decoder { heads, kv_heads, head_width, .. } = self.shape;
        let sets =
            [heads, kv_heads, kv_heads].into_iter().chain(shape.gated_attention.then_some(heads));
        let indexer =
            shape.indexed_blocks.map(|kept| self.seeded.indexer(4, head_width.min(128), 4, kept));
        let indexed = indexer.as_ref().map(|indexer| (indexer.heads + 1) * indexer.width);
        let parts = sets
            .map(|heads| heads * head_width)
            .chain(indexed)
            .map(|rows| self.linear(rows, shape.encoding, shape.biases))
            .collect();
        let turned = indexer.as_ref().map_or(head_width, |indexer| indexer.width / 2);
        let turns = if shape.three_axes { three_axes(turned) } else { rotary(turned) };
        let input = self.read("heads", Weights::Stacked(parts));
        let output = self.value("attended", heads * head_width);
        self.builder.push(Op::Attention(Attention {
            query_norm: shape.qk_norms.then(|| self.seeded.norm(head_width)),
            key_norm: shape.qk_norms.then(|| self.seeded.norm(head_width)),
            window: shape.window.filter(|_| !shape.alternating_windows || layer % 2 == 1),
            sinks: shape.sinks.then(|| self.seeded.floats(heads, 2.0)),
            gated: shape.gated_attention,
            both_ways: shape.both_ways,
            indexer,
            ..Attention::new(input, output, heads, kv_heads, head_width, turns)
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
        self.builder.push(Op::DeltaNet(DeltaNet {
            input,
            output,
            sigmoid_gate: self.shape.streams.is_some(),
            ..op
        }));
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
        let (input, norm) = self.source();
        let scores =
            self.read_from((input, norm.clone()), "scores", Weights::Stacked(vec![router]));
        let (output, accumulate) = self.sink();
        self.builder.push(Op::Experts(Box::new(Experts {
            input,
            norm,
            scores,
            routing: Routing { experts: count, chosen, renormalize: true, scales: None },
            routed: self.seeded.experts(count, width, inner_width, encodings, biases),
            shared: shared.map(|(inner, encoding)| {
                self.seeded.experts(1, width, inner, [encoding; 3], false)
            }),
            activation,
            output,
            accumulate,
        })));
        self.spread(output);
    }

    /// Those of gate, up and down.
    fn encodings(&self, own: Option<Encoding>) -> [Encoding; 3] {
        let Decoder { encoding, up_encoding, down_encoding, .. } = self.shape;
        [None, up_encoding, down_encoding].map(|special| special.or(own).unwrap_or(encoding))
    }

    fn linear(&mut self, rows: usize, encoding: Encoding, bias: bool) -> Linear {
        self.seeded.linear(rows, self.shape.width, encoding, bias)
    }

    pub fn value(&mut self, role: &'static str, width: usize) -> Value {
        if let Some(&(_, value)) = self.scratch.iter().find(|(other, _)| *other == role) {
            return value;
        }
        let value = self.builder.value(width);
        self.scratch.push((role, value));
        value
    }

    /// What a sublayer reads, and through which norm.
    fn source(&mut self) -> (Value, Option<Norm>) {
        match self.shape.streams {
            Some(shape) => (self.blend(shape), None),
            None => (self.residual, Some(self.seeded.norm(self.shape.width))),
        }
    }

    /// What a sublayer writes, and whether it adds to that.
    fn sink(&mut self) -> (Value, bool) {
        match self.shape.streams {
            Some(_) => (self.value("result", self.shape.width), false),
            None => (self.residual, true),
        }
    }

    /// Takes what a sublayer wrote on to the streams, if there are several.
    fn spread(&mut self, result: Value) {
        let Some(shape) = self.shape.streams else { return };
        let op = self.seeded.spread(result, self.residual, shape.count, self.shape.width);
        self.builder.push(Op::Spread(op));
    }

    fn read(&mut self, role: &'static str, weights: Weights) -> Value {
        let source = self.source();
        self.read_from(source, role, weights)
    }

    fn read_from(
        &mut self,
        (input, norm): (Value, Option<Norm>),
        role: &'static str,
        weights: Weights,
    ) -> Value {
        let output = self.value(role, weights.width());
        self.builder.push(Op::Project(Project { norm, ..Project::new(input, weights, output) }));
        output
    }

    /// Adds a projection of `input` to the residual.
    fn add(&mut self, input: Value, columns: usize, encoding: Encoding) {
        let weights =
            Weights::Stacked(vec![self.seeded.linear(self.shape.width, columns, encoding, false)]);
        let (output, accumulate) = self.sink();
        self.builder
            .push(Op::Project(Project { accumulate, ..Project::new(input, weights, output) }));
        self.spread(output);
    }
}
