//! How often a request's drafts have been right of late.

use volano_program::{Drafter, History, Sequence, TokenId};

/// The weight of each guess in the running average.
const RECENCY: f32 = 1.0 / 12.0;

/// What a program's drafts are first taken to be worth.
const FIRST_CHANCE: f32 = 0.7;

/// How much doubt of a program each token wears off, so that it is tried again in time.
const FORGIVENESS: f32 = 1.0 / 256.0;

/// Where the host can learn whether drafts are right.
#[derive(Clone, Copy)]
pub(crate) enum Evidence {
    /// It repeats the lookup for each token that it reads, and so spends none of the device's time.
    Lookup,
    /// Only from rows that had drafts.
    Trials,
}

impl Evidence {
    pub fn of(drafter: &Drafter) -> Self {
        drafter.program().map_or(Self::Lookup, |_| Self::Trials)
    }
}

pub(crate) struct Acceptance {
    chance: f32,
    history: Option<History>,
}

impl Acceptance {
    pub fn new(evidence: Evidence, sequence: &Sequence) -> Self {
        match evidence {
            Evidence::Lookup => Self { chance: 0.0, history: Some(History::of(sequence)) },
            Evidence::Trials => Self { chance: FIRST_CHANCE, history: None },
        }
    }

    /// How likely the next draft is to be accepted.
    pub fn chance(&self) -> f32 {
        self.chance
    }

    /// Learns from the next token of the reply.
    pub fn observe(&mut self, token: TokenId) {
        let Some(history) = &mut self.history else { return self.lean(true, FORGIVENESS) };
        let is_hit = history.guess().next() == Some(token);
        history.push(token);
        self.lean(is_hit, RECENCY);
    }

    /// Learns from a row. The drafts after its first wrong one say nothing.
    pub fn checked(&mut self, drafts: usize, accepted: usize) {
        if self.history.is_none() {
            (0..drafts.min(accepted + 1)).for_each(|draft| self.lean(draft < accepted, RECENCY));
        }
    }

    fn lean(&mut self, is_hit: bool, weight: f32) {
        self.chance += (f32::from(is_hit) - self.chance) * weight;
    }
}
