//! The shapes of the steps that a program is tried on.

use volano_program::Kind::{self, Generated, Prompt};

/// The nth share belongs to the nth sequence.
pub type Batch = Vec<Share>;

/// A sequence's share of a step.
#[derive(Clone, Copy)]
pub struct Share {
    pub kind: Kind,
    pub tokens: usize,
    /// Whether all its tokens have logits, or only the last.
    pub scored: bool,
    /// Where its tokens come from, in turn. `None` is anywhere, at random.
    pub ids: Option<Ids>,
    /// Whether it must fault, after which its slot starts again. Without `ids` its input is NaN.
    pub faulty: bool,
}

/// Consecutive token ids whose rows of a table have something in common.
#[derive(Clone, Copy)]
pub struct Ids {
    pub name: &'static str,
    pub first: usize,
    pub count: usize,
}

impl Ids {
    pub const fn new(name: &'static str, count: usize) -> Self {
        Self { name, first: 0, count }
    }

    /// The ids that follow these.
    pub const fn then(self, name: &'static str, count: usize) -> Self {
        Self { name, first: self.first + self.count, count }
    }
}

impl Share {
    pub fn of(self, ids: Ids) -> Self {
        Self { ids: Some(ids), ..self }
    }

    pub fn unscored(self) -> Self {
        Self { scored: false, ..self }
    }

    pub fn faulty(self) -> Self {
        Self { faulty: true, ..self }
    }
}

pub fn prompt(tokens: usize) -> Share {
    Share { kind: Prompt, tokens, scored: true, ids: None, faulty: false }
}

pub fn generated(tokens: usize) -> Share {
    Share { kind: Generated, ..prompt(tokens) }
}

/// Token counts on both sides of the usual tile sizes, in each kind and in a mix of them. The first
/// sequence gets `depth` positions before the others start.
pub fn usual(depth: usize) -> Vec<Batch> {
    let mut batches = vec![vec![prompt(250).unscored()]; depth / 250];
    let prompts: [&[usize]; 6] = [&[1], &[3], &[5, 3], &[9], &[1, 19, 13], &[70]];
    batches.extend(prompts.map(|counts| counts.iter().copied().map(prompt).collect()));
    batches.push(vec![prompt(237), prompt(63).unscored()]);
    batches.extend([1, 3, 8, 9, 33, 70].map(|rows| vec![generated(1); rows]));
    let runs: [&[usize]; 3] = [&[5], &[4, 9, 1], &[70]];
    batches.extend(runs.map(|counts| counts.iter().copied().map(generated).collect()));
    batches.push(vec![generated(1), prompt(17).unscored(), generated(3), prompt(6)]);
    batches
}

/// Enough for an op that keeps no state, with rows of NaN among the last.
pub fn few() -> Vec<Batch> {
    vec![
        vec![prompt(70), prompt(5).unscored()],
        vec![generated(1)],
        vec![generated(1); 33],
        vec![prompt(3), prompt(2).faulty(), generated(1).faulty(), generated(2)],
    ]
}

/// Prompts that are cut only between chunks and end raggedly, and then replies. Two slots meet NaN
/// and start again, one with each kind.
pub fn aligned() -> Vec<Batch> {
    vec![
        vec![prompt(64)],
        vec![prompt(128), prompt(64).unscored(), prompt(1), prompt(2), prompt(63)],
        vec![prompt(150), prompt(65), generated(1), generated(1), generated(2), prompt(17)],
        vec![generated(1)],
        vec![generated(1); 9],
        vec![generated(70), generated(5), generated(16), generated(2)],
        vec![generated(1); 33],
        vec![generated(1), generated(3).faulty(), generated(1).faulty(), generated(1)],
        vec![generated(1), prompt(70).faulty(), generated(1), generated(1)],
        vec![generated(1), prompt(200), generated(4)],
        vec![generated(1); 3],
    ]
}

pub fn describe(batch: &Batch) -> String {
    let count = |kind| batch.iter().filter(|s| s.kind == kind).map(|s| s.tokens).sum::<usize>();
    format!("{} prompt + {} generated in {} rows", count(Prompt), count(Generated), batch.len())
}
