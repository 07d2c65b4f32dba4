//! How often a request's drafts have been right of late.

use volano_program::{History, Sequence, TokenId};

/// The weight of each token in the running average.
const RECENCY: f32 = 1.0 / 8.0;

/// The host repeats the lookup for each token that it reads. So it learns when drafts would be
/// accepted without spending the device's time on any.
pub(crate) struct Acceptance {
    chance: f32,
    history: History,
}

impl Acceptance {
    pub fn new(sequence: &Sequence) -> Self {
        Self { chance: 0.0, history: History::of(sequence) }
    }

    /// How likely the next draft is to be accepted.
    pub fn chance(&self) -> f32 {
        self.chance
    }

    /// Learns from the next token of the reply.
    pub fn observe(&mut self, token: TokenId) {
        let is_hit = self.history.guess().next() == Some(token);
        self.chance += (f32::from(is_hit) - self.chance) * RECENCY;
        self.history.push(token);
    }
}
