//! Where a prompt's window and recurrent state are worth keeping.
//!
//! Each mark takes memory, and with recurrent layers it ends a chunk, which costs a read of all
//! the weights. So a long history does not get one for each message.

use std::{collections::BTreeSet, ops::Bound};

use volano_program::PAGE_TOKENS;

use super::Found;
use crate::images::Images;
use crate::layout::round_down;

/// A mark also serves the boundaries that are less than this many tokens after it.
const REACH: usize = 3 * PAGE_TOKENS;

/// How many of a prompt's last boundaries get marks. Its first does too, as it ends the
/// instructions that other conversations share.
const RECENT: usize = 3;

/// What a request says of where later prompts may part from its own.
pub(crate) struct Hints {
    boundaries: Vec<usize>,
    fork: Option<usize>,
    length: usize,
}

impl Hints {
    /// Hints for a prompt of `length` tokens.
    pub fn new(mut boundaries: Vec<usize>, fork: Option<usize>, length: usize) -> Self {
        boundaries.retain(|&boundary| boundary <= length);
        boundaries.sort_unstable();
        Self { boundaries, fork: fork.filter(|&fork| fork <= length), length }
    }

    /// The positions whose state should outlast the turns that start later than they.
    pub fn lasting(&self) -> impl Iterator<Item = usize> {
        self.boundaries.first().copied().into_iter().chain(self.fork)
    }
}

/// Positions between pages.
#[derive(Default)]
pub(crate) struct Marks(BTreeSet<usize>);

impl Marks {
    pub fn new(hints: &Hints, found: &Found) -> Self {
        let mut spaced = Self(BTreeSet::from([found.position()]));
        let ahead = hints.boundaries.iter().filter(|&&boundary| boundary > found.position());
        ahead.for_each(|&boundary| spaced.add_unless_served(boundary));

        let mut marks = Self(spaced.0.into_iter().rev().take(RECENT).collect());
        marks.add(found.position());
        hints.fork.into_iter().for_each(|fork| marks.add(fork));
        for position in hints.lasting().chain([found.parting().min(hints.length)]) {
            marks.add_unless_served(position);
        }
        marks.add(hints.length);
        marks
    }

    pub fn add(&mut self, position: usize) {
        self.0.insert(round_down(position, PAGE_TOKENS));
    }

    /// Moves those that would split one of `images` back to before it.
    pub fn avoiding(self, images: &Images) -> Self {
        Self(self.0.into_iter().map(|mark| images.cut_before(mark, PAGE_TOKENS)).collect())
    }

    /// Those after `position`, in order.
    pub fn after(&self, position: usize) -> impl Iterator<Item = usize> {
        self.0.range((Bound::Excluded(position), Bound::Unbounded)).copied()
    }

    pub fn contains(&self, position: usize) -> bool {
        self.0.contains(&position)
    }

    fn add_unless_served(&mut self, position: usize) {
        if position - self.0.range(..=position).next_back().unwrap_or(&0) >= REACH {
            self.add(position);
        }
    }
}
