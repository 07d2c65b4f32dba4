//! What a [`Decoder`](super::Decoder) has in place of one residual stream.

use volano_program::{Blend, Curve, Normalize, Op, Permute, Project, Value, Weights};

use super::{StreamShape, build::Model};
use crate::seeded::INT8;

impl Model {
    /// Starts each stream as a copy of the embedding.
    pub(super) fn repeat(&mut self, shape: StreamShape) {
        let (input, width) = (self.residual, self.shape.width as u32);
        self.residual = self.builder.value(shape.count * self.shape.width);
        let order = (0..shape.count).flat_map(|_| 0..width).collect();
        self.builder.push(Op::Permute(Permute { input, order, output: self.residual }));
    }

    /// What a sublayer reads of the streams.
    pub(super) fn blend(&mut self, shape: StreamShape) -> Value {
        let (run, encoding) = (self.shape.width, self.shape.encoding);
        let (all, input) = (shape.count * run, self.residual);
        let [streams, low, gates, output] =
            [("normal", all), ("low", shape.rank), ("gates", all), ("blend", run)]
                .map(|(role, width)| self.value(role, width));
        let (norm, centered, bias) = (self.seeded.norm(all), false, None);
        self.builder.push(Op::Normalize(Normalize {
            input,
            norm,
            run,
            centered,
            bias,
            output: streams,
        }));
        let down = Weights::Stacked(vec![self.seeded.linear(shape.rank, all, encoding, false)]);
        let curve = Some(Curve::Silu(0.5));
        self.builder.push(Op::Project(Project { curve, ..Project::new(streams, down, low) }));
        let up = Weights::Stacked(vec![self.seeded.linear(all, shape.rank, INT8, false)]);
        self.builder.push(Op::Project(Project::new(low, up, gates)));
        self.builder.push(Op::Blend(Blend { streams, gates, output }));
        output
    }

    /// Infuses the streams with an embedding of the latest tokens.
    pub(super) fn ngrams(&mut self, shape: StreamShape) {
        let (width, columns) = (self.shape.width, shape.ngram_width);
        let (all, embedded) = (shape.count * width, 2 * shape.ngram_heads * columns);
        let [rows, keys] = [embedded, all + width].map(|width| self.builder.value(width));
        self.builder.push(Op::Ngrams(self.seeded.ngrams(rows, shape.ngram_heads, columns, INT8)));
        let weights = self.seeded.linear(all + width, embedded, self.shape.encoding, false);
        self.builder.push(Op::Project(Project::new(rows, Weights::Stacked(vec![weights]), keys)));
        self.builder.push(Op::Infuse(self.seeded.infuse(keys, self.residual, all)));
    }
}
