//! Repeatable weights and inputs.

use std::iter::repeat_with;

use fastrand::Rng;
use volano_program::{
    Activation, Code, Coordinates, DeltaNet, Embedding, Encoding, FeedForward, FloatType, Given,
    Grouped, Indexer, Infuse, Kind, Linear, Matrix, NgramHead, Ngrams, Norm, Offset, Rotary, Scale,
    Spread, TokenId, Value,
};

pub const F32: Encoding = Encoding::Float(FloatType::F32);
pub const F16: Encoding = Encoding::Float(FloatType::F16);
pub const BF16: Encoding = Encoding::Float(FloatType::Bf16);
pub const INT5: Encoding = Encoding::Grouped(Grouped::symmetric(5));
pub const INT8: Encoding = Encoding::Grouped(Grouped::symmetric(8));
pub const TWO_LEVEL4: Encoding = Encoding::Grouped(Grouped::two_level_affine(4));
pub const TWO_LEVEL6: Encoding = Encoding::Grouped(Grouped::two_level_symmetric(6));
pub const FP4: Encoding = Encoding::Grouped(Grouped {
    code: Code::Fp4,
    group: 32,
    scale: Scale::PowerOfTwo,
    offset: Offset::None,
});

/// The activation of gpt-oss, with a limit that inputs of ordinary size often pass.
pub const CLAMPED: Activation = Activation::ClampedSilu { limit: 1.5, slope: 1.702 };

/// A stream of test data that depends on its seed alone.
pub struct Seeded(Rng);

impl Seeded {
    pub fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    /// Bell-shaped values around zero.
    pub fn floats(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        let bell = || (self.0.f32() + self.0.f32() + self.0.f32() - 1.5) * 2.0 * deviation;
        repeat_with(bell).take(count).collect()
    }

    pub fn tokens(&mut self, count: usize, vocabulary: usize) -> Vec<TokenId> {
        repeat_with(|| self.0.u32(..vocabulary as u32)).take(count).collect()
    }

    /// A mask that allows about half of the tokens.
    pub fn mask(&mut self, vocabulary: usize) -> Vec<u32> {
        repeat_with(|| self.0.u32(..)).take(vocabulary.div_ceil(32)).collect()
    }

    /// A matrix whose outputs are about `gain` times the size of its inputs.
    pub fn matrix(&mut self, rows: usize, columns: usize, encoding: Encoding, gain: f32) -> Matrix {
        Matrix::random(rows, columns, encoding, gain / (columns as f32).sqrt(), self.0.u64(..))
    }

    /// A layer that keeps the size of its inputs.
    pub fn linear(
        &mut self,
        rows: usize,
        columns: usize,
        encoding: Encoding,
        bias: bool,
    ) -> Linear {
        let matrix = self.matrix(rows, columns, encoding, 1.0);
        Linear { matrix, bias: bias.then(|| self.floats(rows, 0.5)) }
    }

    /// The weights of `count` experts, in the encodings of gate, up and down.
    pub fn experts(
        &mut self,
        count: usize,
        width: usize,
        inner: usize,
        [gate, up, down]: [Encoding; 3],
        bias: bool,
    ) -> FeedForward {
        FeedForward {
            gate: self.linear(count * inner, width, gate, bias),
            up: self.linear(count * inner, width, up, bias),
            down: self.linear(count * width, inner, down, bias),
        }
    }

    /// A recurrent op from the first value to the second. Its heads forget at many speeds.
    pub fn delta_net(
        &mut self,
        [key_heads, value_heads]: [usize; 2],
        [key_width, value_width]: [usize; 2],
    ) -> DeltaNet {
        const TAPS: usize = 4;
        let mut op = DeltaNet {
            sigmoid_gate: false,
            input: Value(0),
            output: Value(1),
            key_heads,
            value_heads,
            key_width,
            value_width,
            interleaved: false,
            convolution: Vec::new(),
            decay_rates: [0.01, 0.1, 0.003, 1.0].into_iter().cycle().take(value_heads).collect(),
            step_biases: self.floats(value_heads, 0.5),
            // Near the mean square of what a head recalls. A far smaller one would blow rounding up
            // to full size whenever a query is at right angles to the keys.
            norm: Norm { epsilon: 2e-3 / key_width as f32, ..self.norm(value_width) },
        };
        op.convolution = self.floats(op.channels() * TAPS, 0.5);
        op
    }

    pub fn indexer(&mut self, heads: usize, width: usize, block: usize, kept: usize) -> Indexer {
        Indexer {
            heads,
            width,
            block,
            kept,
            query_norm: self.norm(width),
            key_norm: self.norm(width),
        }
    }

    /// For `count` streams of `width`.
    pub fn spread(&mut self, input: Value, output: Value, count: usize, width: usize) -> Spread {
        let weights = self.floats(count * count * width, ((count * width) as f32).sqrt().recip());
        Spread { input, weights, epsilon: 1e-6, output }
    }

    /// For streams of `channels` in all.
    pub fn infuse(&mut self, input: Value, output: Value, channels: usize) -> Infuse {
        let [key_norm, stream_norm, share_norm] = [channels; 3].map(|width| self.norm(width));
        let convolution = self.floats(4 * channels, 0.5);
        Infuse { input, key_norm, stream_norm, share_norm, convolution, dilation: 3, output }
    }

    /// With `heads` for pairs of tokens and as many for triples, over more rows than memory holds.
    pub fn ngrams(
        &mut self,
        output: Value,
        heads: usize,
        columns: usize,
        encoding: Encoding,
    ) -> Ngrams {
        const ROWS: usize = 20_000_100;
        let head = |index| NgramHead {
            tokens: 2 + index / heads,
            start: index * ROWS,
            rows: ROWS - 2 * index - 1,
        };
        Ngrams {
            table: Matrix::random(2 * heads * ROWS, columns, encoding, 1.0, self.0.u64(..)),
            multipliers: repeat_with(|| self.0.i64(..) | 1).take(3).collect(),
            heads: (0..2 * heads).map(head).collect(),
            boundary: 3,
            output,
        }
    }

    /// For a prompt, runs of stand-ins: some long, some side by side, and some at either end.
    pub fn images(&mut self, given: &Given, width: usize) -> Vec<Embedding> {
        let (mut images, mut start) = (Vec::new(), 0);
        while given.kind == Kind::Prompt && start < given.tokens.len() {
            let length = [1, 6, 45, 140][self.0.usize(..4)].min(given.tokens.len() - start);
            if self.0.u8(..4) > 0 {
                images.push(Embedding { start, vectors: self.floats(length * width, 1.0).into() });
            }
            start += length;
        }
        images
    }

    /// Any for a prompt's first tokens, and any lag for the rest.
    pub fn coordinates(&mut self, given: &Given) -> Coordinates {
        let count =
            if given.kind == Kind::Prompt { self.0.usize(..=given.tokens.len()) } else { 0 };
        let listed = repeat_with(|| [(); 3].map(|()| self.0.u32(..300))).take(count).collect();
        Coordinates { listed, lag: self.0.u32(..=given.position) }
    }

    pub fn norm(&mut self, width: usize) -> Norm {
        Norm { weight: repeat_with(|| 0.5 + self.0.f32()).take(width).collect(), epsilon: 1e-6 }
    }
}

/// [`rotary`], with pairs that take the three axes in turn.
pub fn three_axes(width: usize) -> Rotary {
    Rotary { axes: (0..3).cycle().take(width / 2).collect(), ..rotary(width) }
}

/// The usual frequencies for turning the first `width` elements of a head.
pub fn rotary(width: usize) -> Rotary {
    let frequency = |pair| 10_000_f32.powf(-2.0 * pair as f32 / width as f32);
    Rotary::new((0..width / 2).map(frequency).collect())
}
