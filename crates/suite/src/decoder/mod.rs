//! A whole transformer of any shape, with seeded weights.

mod build;
mod published;
mod streams;

use volano_program::{Activation, Encoding};

use crate::seeded::{F32, INT8};

/// The shape of a transformer. The default is tiny and dense.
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
    /// If set, that of the down matrices instead.
    pub down_encoding: Option<Encoding>,
    /// If set, that of the head instead, and of the table if they are tied.
    pub head_encoding: Option<Encoding>,
    /// How many positions a token sees. `None` is all of them.
    pub window: Option<usize>,
    /// Whether every second layer sees all positions in spite of the window.
    pub alternating_windows: bool,
    /// Whether attention has sinks.
    pub sinks: bool,
    /// Whether attention has an output gate.
    pub gated_attention: bool,
    /// Whether query and key heads are normalized.
    pub qk_norms: bool,
    /// Whether queries, keys and values have biases.
    pub biases: bool,
    /// Whether the embedding table is also the head.
    pub tied: bool,
    /// If set, these take the place of every feed-forward block.
    pub experts: Option<ExpertShape>,
    /// If set, this takes the place of attention in most layers.
    pub delta_net: Option<DeltaShape>,
    /// If set, these take the place of the one residual stream.
    pub streams: Option<StreamShape>,
    /// If set, attention has an indexer, which keeps this many blocks of four.
    pub indexed_blocks: Option<usize>,
    /// Whether rotation goes by three axes.
    pub three_axes: bool,
    /// Whether an image's tokens see each other both ways.
    pub both_ways: bool,
    /// How many of the first layers each add another part of an image's vectors.
    pub deep_stack: usize,
    /// Picks the weights.
    pub seed: u64,
}

/// The shape of a mixture of experts.
#[derive(Clone, Copy, Debug)]
pub struct ExpertShape {
    /// Routed experts.
    pub count: usize,
    /// How many of them a token uses.
    pub chosen: usize,
    /// Elements inside each.
    pub inner_width: usize,
    /// If set, that of the routed experts instead of [`Decoder::encoding`].
    pub encoding: Option<Encoding>,
    /// The inner width and the encoding of a shared expert.
    pub shared: Option<(usize, Encoding)>,
    /// Whether the router and the routed experts have biases.
    pub biases: bool,
    /// That of every expert.
    pub activation: Activation,
}

/// The shape of a recurrent layer.
#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads.
    pub value_heads: usize,
    /// Elements of a query or key head.
    pub key_width: usize,
    /// Elements of a value head.
    pub value_width: usize,
    /// The last of each run of this many layers is attention instead.
    pub attention_every: usize,
}

/// The shape of gated residual streams, and of the n-grams that the second layer adds to them.
#[derive(Clone, Copy, Debug)]
pub struct StreamShape {
    /// Streams.
    pub count: usize,
    /// Elements of the bottleneck that their gates come from.
    pub rank: usize,
    /// Heads for pairs of tokens, and as many for triples.
    pub ngram_heads: usize,
    /// Elements of each.
    pub ngram_width: usize,
}

impl ExpertShape {
    /// Routed experts with SiLU, and nothing else.
    pub const fn new(count: usize, chosen: usize, inner_width: usize) -> Self {
        let activation = Activation::Silu;
        Self { count, chosen, inner_width, encoding: None, shared: None, biases: false, activation }
    }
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
            down_encoding: None,
            head_encoding: None,
            window: None,
            alternating_windows: false,
            sinks: false,
            gated_attention: false,
            experts: None,
            delta_net: None,
            streams: None,
            indexed_blocks: None,
            three_axes: false,
            both_ways: false,
            deep_stack: 0,
            qk_norms: false,
            biases: false,
            tied: false,
            seed: 0,
        }
    }
}

impl Decoder {
    /// Tiny models for a back end's float and integer kernels.
    pub(crate) fn pair() -> [Self; 2] {
        let plain = Self::default();
        [
            Self { qk_norms: true, ..plain },
            Self { encoding: INT8, window: Some(41), biases: true, tied: true, ..plain },
        ]
    }

    /// A tiny mixture of experts.
    pub fn sparse() -> Self {
        let experts = ExpertShape { shared: Some((96, F32)), ..ExpertShape::new(8, 3, 32) };
        Self { encoding: INT8, experts: Some(experts), ..Self::default() }
    }

    /// A tiny model with attention between two recurrent layers.
    pub fn hybrid() -> Self {
        let shape = DeltaShape {
            key_heads: 1,
            value_heads: 2,
            key_width: 32,
            value_width: 48,
            attention_every: 2,
        };
        Self { layers: 3, delta_net: Some(shape), gated_attention: true, ..Self::default() }
    }

    /// A tiny hybrid with gated streams, n-grams and an indexer.
    pub fn indexed() -> Self {
        let streams = StreamShape { count: 3, rank: 32, ngram_heads: 1, ngram_width: 32 };
        Self { layers: 2, streams: Some(streams), indexed_blocks: Some(5), ..Self::hybrid() }
    }

    /// A tiny model that uses both pools of pages.
    pub fn windowed() -> Self {
        Self { window: Some(10), alternating_windows: true, sinks: true, ..Self::default() }
    }
}
