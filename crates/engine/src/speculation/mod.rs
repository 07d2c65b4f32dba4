//! How many drafts each row of a step asks for. The device makes and checks them.

mod acceptance;
mod cost;

use volano_program::MAX_DRAFTS;

pub(crate) use acceptance::{Acceptance, Evidence};
pub(crate) use cost::StepCost;

/// A row whose drafts are less likely than this gets none. The margin pays for what [`StepCost`]
/// leaves out, and for an estimate that is some steps old.
const LEAST_CHANCE: f32 = 0.5;

/// What a decoding row could make of drafts.
#[derive(Clone, Copy)]
pub(crate) struct Prospect {
    /// How likely a draft is to be accepted, if those before it are.
    pub chance: f32,
    /// The most that it has room for.
    pub most: usize,
}

/// For each row, its share of the drafts that promise the most tokens for the step's cost. There
/// are no more than `room` in all.
pub(crate) fn share_drafts(rows: &[Prospect], room: usize, cost: &StepCost) -> Vec<usize> {
    let mut offers = Vec::new();
    for (row, prospect) in rows.iter().enumerate().filter(|(_, row)| row.chance >= LEAST_CHANCE) {
        let counts = 1..=prospect.most.min(MAX_DRAFTS);
        offers.extend(counts.map(|count| (prospect.chance.powi(count as i32), row, count)));
    }
    offers.sort_by(|a, b| b.0.total_cmp(&a.0));
    offers.truncate(room);

    let mut counts = vec![0; rows.len()];
    let mut tokens = rows.len() as f32;
    let (mut best_rate, mut best, mut rounds) = (tokens / cost.of(rows.len(), 0, 0), 0, 0);
    for (taken, &(chance, _, count)) in (1..).zip(&offers) {
        tokens += chance;
        rounds = rounds.max(count);
        let rate = tokens / cost.of(rows.len(), taken, rounds);
        if rate > best_rate {
            (best_rate, best) = (rate, taken);
        }
    }
    offers[..best].iter().for_each(|&(_, row, _)| counts[row] += 1);
    counts
}
