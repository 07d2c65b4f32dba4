//! A job that holds a slot: which row it wants next, and what to make of a row's outcome.

use volano_program::{
    Capacity, Given, Input, Kind, Outcome, Output, PAGE_TOKENS, PageId, Row, SlotId,
};

use crate::job::Job;

/// What is left of a step's capacity.
pub(crate) struct Room {
    prompt: usize,
    generated: usize,
    outputs: usize,
}

impl Room {
    /// The room beside `decoding` fed rows. Those wait for the whole step, so while there are any,
    /// prompts get only a quarter of their room.
    pub fn beside(decoding: usize, capacity: &Capacity) -> Self {
        let share = if decoding == 0 { usize::MAX } else { capacity.prompt_tokens / 4 };
        let rest = capacity.outputs - decoding;
        let prompt = share.max(PAGE_TOKENS).min(capacity.prompt_tokens);
        Self { prompt, generated: rest, outputs: rest }
    }
}

/// What a queued row is there for.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    /// The [`Running::rank`] of its owner.
    pub rank: u64,
    /// The position after its last.
    end: usize,
    scores: bool,
}

pub(crate) struct Running {
    pub job: Job,
    /// Its place in the order of admission.
    pub rank: u64,
    pub slot: SlotId,
    pub pages: Vec<PageId>,
    /// The positions that its rows so far cover. The device is this far at most.
    pub queued: usize,
    /// Set when it is to give up its slot and pages, and wait to be resumed.
    pub preempted: bool,
    /// The positions that come from the host: the prompt, and the reply that it was admitted with.
    given: usize,
    /// Its rows that have not come back.
    unsettled: usize,
}

impl Running {
    pub fn new(mut job: Job, rank: u64, slot: SlotId, pages: Vec<PageId>) -> Self {
        job.admitted();
        let given = job.known();
        Self { job, rank, slot, pages, queued: 0, preempted: false, given, unsettled: 0 }
    }

    /// Whether it only waits for its queued rows.
    pub fn is_leaving(&self) -> bool {
        self.preempted || self.job.is_over()
    }

    /// Whether its slot and pages can go to another.
    pub fn has_left(&self) -> bool {
        self.unsettled == 0 && self.is_leaving()
    }

    /// Whether it may come to need more pages than it holds.
    pub fn may_grow(&self) -> bool {
        self.pages.len() * PAGE_TOKENS < self.job.most_positions()
    }

    /// Whether it wants a fed row that starts before `horizon`.
    pub fn wants_feeding(&self, horizon: usize) -> bool {
        let end = self.job.most_positions().min(horizon);
        (self.given..end).contains(&self.queued) && !self.is_leaving()
    }

    pub fn fed_row(&mut self) -> (Row, Receipt) {
        self.row(Input::Fed { drafts: Vec::new() })
    }

    /// The next chunk of its prompt, or of the reply that it replays, if any fits.
    pub fn given_row(&mut self, room: &mut Room, horizon: usize) -> Option<(Row, Receipt)> {
        let start = self.queued;
        if start >= self.given || room.outputs == 0 || self.is_leaving() {
            return None;
        }
        let (sequence, unscored) = (&self.job.sequence, &self.job.unscored);
        let (kind, tokens, first, left) = match sequence.prompt.len() {
            length if start < length => (Kind::Prompt, &sequence.prompt, 0, &mut room.prompt),
            length => (Kind::Generated, &sequence.reply, length, &mut room.generated),
        };
        let scores = unscored.contains(&start);
        let mut last = (first + tokens.len()).min(self.given).min(horizon);
        if start < unscored.end && !unscored.is_empty() {
            last = last.min(if scores { unscored.end } else { unscored.start });
        }
        let end = cut(start, last, if scores { room.outputs.min(*left) } else { *left })?;

        let output = if scores {
            Output::Score(tokens[start + 1..=end].to_vec())
        } else if end == self.given && sequence.budget > 0 {
            Output::Sample
        } else {
            Output::Nothing
        };
        let tokens = tokens[start - first..end - first].to_vec();
        let position = start as u32;
        let input = Input::Given(Given { kind, position, tokens, embeddings: Vec::new(), output });
        *left -= input.positions();
        room.outputs -= input.outputs();
        Some(self.row(input))
    }

    fn row(&mut self, input: Input) -> (Row, Receipt) {
        self.queued += input.positions();
        self.unsettled += 1;
        let scores = matches!(input, Input::Given(Given { output: Output::Score(_), .. }));
        let pages = self.pages[..self.queued.div_ceil(PAGE_TOKENS)].to_vec();
        let receipt = Receipt { rank: self.rank, end: self.queued, scores };
        (Row { slot: self.slot, pages, input }, receipt)
    }

    pub fn settle(&mut self, receipt: Receipt, outcome: Outcome) {
        self.unsettled -= 1;
        match outcome {
            Err(fault) => self.job.fail(fault.into()),
            Ok(tokens) if receipt.scores => {
                self.job.scored(tokens);
                self.job.reached(receipt.end);
            }
            Ok(tokens) => {
                self.job.reached(receipt.end);
                tokens.into_iter().for_each(|token| self.job.sampled(token));
            }
        }
    }
}

/// Where a chunk of `start..last` ends if it has `room`. It is cut between pages where it can be,
/// which keeps the kernels' tiles full.
fn cut(start: usize, last: usize, room: usize) -> Option<usize> {
    let furthest = start + room;
    let aligned = furthest - furthest % PAGE_TOKENS;
    let end = match furthest >= last {
        true => last,
        false if aligned > start => aligned,
        false => furthest,
    };
    (end > start).then_some(end)
}
