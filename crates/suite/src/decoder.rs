//! A whole transformer of any shape, with seeded weights.

use volano_program::{
    Activation, Attention, Embed, Encoding, Op, Program, ProgramBuilder, Project, Select, Weights,
};

use crate::seeded::{F32, INT8, Seeded, rotary};

/// The deviation of the logits: wide enough to have favourites, narrow enough for draws to vary.
const LOGIT_DEVIATION: f32 = 2.0;

/// The shape of a dense transformer. The default is tiny.
#[derive(Clone, Copy, Debug)]
pub struct Decoder {
    /// Pairs of attention and feed-forward blocks.
    pub layers: usize,
    /// Elements of the residual stream.
    pub width: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements of a head.
    pub head_width: usize,
    /// Elements inside a feed-forward block.
    pub feed_forward: usize,
    /// Tokens.
    pub vocabulary: usize,
    /// That of every matrix.
    pub encoding: Encoding,
    /// If set, that of the up matrices instead, which then differ from their gates.
    pub up_encoding: Option<Encoding>,
    /// How many positions a token sees. `None` is all of them.
    pub window: Option<usize>,
    /// Whether query and key heads are normalized.
    pub qk_norms: bool,
    /// Whether queries, keys and values have biases.
    pub biases: bool,
    /// Whether the embedding table is also the head.
    pub tied: bool,
    /// Picks the weights.
    pub seed: u64,
}

impl Default for Decoder {
    fn default() -> Self {
        Self {
            layers: 2,
            width: 64,
            heads: 2,
            kv_heads: 1,
            head_width: 64,
            feed_forward: 96,
            vocabulary: 256,
            encoding: F32,
            up_encoding: None,
            window: None,
            qk_norms: false,
            biases: false,
            tied: false,
            seed: 0,
        }
    }
}

impl Decoder {
    /// Tiny models for a back end's float and integer kernels, which between them use every option.
    pub(crate) fn pair() -> [Self; 2] {
        let plain = Self::default();
        [
            Self { qk_norms: true, ..plain },
            Self { encoding: INT8, window: Some(41), biases: true, tied: true, ..plain },
        ]
    }

    /// Builds the model. Its weights are made as they are read.
    ///
    /// # Panics
    /// If the shapes do not fit each other or the encoding.
    pub fn program(&self) -> Program {
        let Self { width, heads, kv_heads, head_width, feed_forward, encoding, .. } = *self;
        let mut seeded = Seeded::new(self.seed);
        let mut builder = ProgramBuilder::default();
        let qkv_rows = [heads, kv_heads, kv_heads].map(|heads| heads * head_width);
        let [residual, qkv, mixed, hidden, selected, logits] =
            [width, qkv_rows.iter().sum(), qkv_rows[0], feed_forward, width, self.vocabulary]
                .map(|width| builder.value(width));
        let normed = |input, norm, weights, output| {
            Op::Project(Project { input, norm: Some(norm), weights, output, accumulate: false })
        };
        let added = |input, linear| {
            let weights = Weights::Stacked(vec![linear]);
            Op::Project(Project { input, norm: None, weights, output: residual, accumulate: true })
        };

        let table = seeded.matrix(self.vocabulary, width, encoding, LOGIT_DEVIATION);
        builder.push(Op::Embed(Embed { table: table.clone(), output: residual }));
        for _ in 0..self.layers {
            let parts = qkv_rows.map(|rows| seeded.linear(rows, width, encoding, self.biases));
            builder.push(normed(residual, seeded.norm(width), Weights::Stacked(parts.into()), qkv));
            builder.push(Op::Attention(Attention {
                input: qkv,
                output: mixed,
                heads,
                kv_heads,
                head_width,
                query_norm: self.qk_norms.then(|| seeded.norm(head_width)),
                key_norm: self.qk_norms.then(|| seeded.norm(head_width)),
                rotary: rotary(head_width),
                scale: (head_width as f32).sqrt().recip(),
                window: self.window,
            }));
            builder.push(added(mixed, seeded.linear(width, qkv_rows[0], encoding, false)));
            let [gate, up] = [encoding, self.up_encoding.unwrap_or(encoding)]
                .map(|encoding| seeded.linear(feed_forward, width, encoding, false));
            let gated = Weights::Gated { gate, up, activation: Activation::Silu };
            builder.push(normed(residual, seeded.norm(width), gated, hidden));
            builder.push(added(hidden, seeded.linear(width, feed_forward, encoding, false)));
        }
        builder.push(Op::Select(Select { input: residual, output: selected }));
        let own_head = seeded.matrix(self.vocabulary, width, encoding, LOGIT_DEVIATION);
        let head = Weights::Stacked(vec![if self.tied { table } else { own_head }.into()]);
        builder.push(normed(selected, seeded.norm(width), head, logits));
        builder.finish().expect("a decoder's shapes fit")
    }
}
