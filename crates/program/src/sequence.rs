//! What a slot on the device knows of its sequence: how to sample, and when to stop.

use crate::TokenId;

/// How the next token is chosen. The fields apply in the order given, and ties at a cut-off stay.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Divides positive logits, and multiplies negative ones, of tokens in the prompt or the reply.
    pub repetition_penalty: f32,
    /// Subtracted from a logit for each time that its token is in the reply.
    pub frequency_penalty: f32,
    /// Subtracted from the logit of each token that is in the reply.
    pub presence_penalty: f32,
    /// Added to logits. A token appears at most once.
    pub logit_bias: Vec<(TokenId, f32)>,
    /// Divides the logits. Zero takes the largest, and the lowest id among equals.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens that hold this share of the remaining probability.
    pub top_p: f32,
    /// Keeps tokens that are at least this likely relative to the likeliest.
    pub min_p: f32,
    /// Keys the [`Noise`].
    pub seed: u64,
}

impl Default for Sampling {
    /// The model's own distribution.
    fn default() -> Self {
        Self {
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
        }
    }
}

impl Sampling {
    /// Below this, a temperature counts as zero: dividing by it could overflow.
    pub const LOWEST_TEMPERATURE: f32 = 1e-5;

    /// Whether the likeliest token is always taken.
    pub fn is_greedy(&self) -> bool {
        self.temperature < Self::LOWEST_TEMPERATURE
    }

    /// Whether earlier tokens change the logits.
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.frequency_penalty != 0.0
            || self.presence_penalty != 0.0
    }
}

/// A token that may not be sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ban {
    /// The token.
    pub token: TokenId,
    /// If set, the ban starts once the reply holds this token. The device watches for it, so the
    /// ban does not depend on how far steps are queued ahead.
    pub after: Option<TokenId>,
}

/// The state that a slot starts with.
#[derive(Clone, Debug, Default)]
pub struct Sequence {
    /// How to choose tokens.
    pub sampling: Sampling,
    /// The prompt, for the repetition penalty. Steps feed it to the model.
    pub prompt: Vec<TokenId>,
    /// The reply so far, if the sequence is being resumed.
    pub reply: Vec<TokenId>,
    /// Tokens never to sample.
    pub bans: Vec<Ban>,
    /// Sampling one of these sets the slot's done flag.
    pub end_tokens: Vec<TokenId>,
    /// So does sampling this many more tokens.
    pub budget: u32,
    /// How many of the likeliest tokens to report beside each chosen one.
    pub alternatives: usize,
}

/// A sequence's settings cannot be honoured.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum SequenceError {
    #[error("{setting} is {value}, but must be {range}")]
    OutOfRange { setting: &'static str, value: f32, range: &'static str },
    #[error("{count} {what} were given, but the limit is {limit}")]
    TooMany { what: &'static str, count: usize, limit: usize },
    #[error("token id {token} is outside the model's vocabulary of {vocabulary}")]
    UnknownToken { token: TokenId, vocabulary: usize },
    #[error("token id {0} has more than one logit bias")]
    RepeatedBias(TokenId),
}

impl Sequence {
    /// The most logit biases.
    pub const MAX_BIASES: usize = 1024;
    /// The most bans.
    pub const MAX_BANS: usize = 256;
    /// The most end tokens.
    pub const MAX_END_TOKENS: usize = 32;
    /// The most alternatives.
    pub const MAX_ALTERNATIVES: usize = 20;

    /// Checks every setting against its range, and every token against `vocabulary`.
    pub fn validate(&self, vocabulary: usize) -> Result<(), SequenceError> {
        let s = &self.sampling;
        let within = |setting, value: f32, low: f32, high: f32, range| {
            let error = SequenceError::OutOfRange { setting, value, range };
            (low..=high).contains(&value).then_some(()).ok_or(error)
        };
        within("temperature", s.temperature, 0.0, 1e3, "from 0 to 1000")?;
        within("top_p", s.top_p, 0.0, 1.0, "from 0 to 1")?;
        within("min_p", s.min_p, 0.0, 1.0, "from 0 to 1")?;
        within("repetition_penalty", s.repetition_penalty, 0.01, 100.0, "from 0.01 to 100")?;
        within("frequency_penalty", s.frequency_penalty, -100.0, 100.0, "from -100 to 100")?;
        within("presence_penalty", s.presence_penalty, -100.0, 100.0, "from -100 to 100")?;
        for (what, count, limit) in [
            ("logit biases", s.logit_bias.len(), Self::MAX_BIASES),
            ("banned tokens", self.bans.len(), Self::MAX_BANS),
            ("end tokens", self.end_tokens.len(), Self::MAX_END_TOKENS),
            ("top logprobs", self.alternatives, Self::MAX_ALTERNATIVES),
        ] {
            if count > limit {
                return Err(SequenceError::TooMany { what, count, limit });
            }
        }
        for (index, &(token, bias)) in s.logit_bias.iter().enumerate() {
            within("a logit bias", bias, -1e4, 1e4, "from -10000 to 10000")?;
            if s.logit_bias[..index].iter().any(|earlier| earlier.0 == token) {
                return Err(SequenceError::RepeatedBias(token));
            }
        }
        let listed = self.prompt.iter().chain(&self.reply).chain(&self.end_tokens).copied();
        let biased = s.logit_bias.iter().map(|&(token, _)| token);
        let banned = self.bans.iter().flat_map(|ban| ban.after.into_iter().chain([ban.token]));
        match listed.chain(biased).chain(banned).find(|&token| token as usize >= vocabulary) {
            Some(token) => Err(SequenceError::UnknownToken { token, vocabulary }),
            None => Ok(()),
        }
    }
}

/// Gumbel noise for one position of one sequence.
///
/// The largest of `logit / temperature + noise` is a draw from the softmax. The noise depends on
/// the seed, the position and the token alone, so neither batching nor drafts can change a draw.
#[derive(Clone, Copy, Debug)]
pub struct Noise([u32; 2]);

impl Noise {
    /// The noise for the token that will stand at `position`.
    pub fn new(seed: u64, position: u32) -> Self {
        let key = scramble(scramble(seed).wrapping_add(u64::from(position)));
        Self([key as u32, (key >> 32) as u32])
    }

    /// Uniform bits for `token`. The smaller they are, the larger its noise.
    #[inline]
    pub fn bits(self, token: TokenId) -> u32 {
        self.0.into_iter().fold(token, |x, key| {
            let x = x ^ key;
            let x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
            let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
            x ^ (x >> 16)
        })
    }

    /// The noise that `bits` stand for. It is finest where it is largest, which is where it decides.
    #[inline]
    pub fn gumbel(bits: u32) -> f32 {
        let uniform = ((bits as f32 + 0.5) / 2_f32.powi(32)).min(1.0 - f32::EPSILON);
        -(-(-uniform).ln_1p()).ln()
    }
}

/// One round of SplitMix64.
fn scramble(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
