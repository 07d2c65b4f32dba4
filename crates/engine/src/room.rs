//! What is left of a step's capacity, and where that cuts a chunk.

use std::ops::Range;

use volano_program::{Capacity, Input, Kind, PAGE_TOKENS};

use crate::layout::round_down;

pub(crate) struct Room {
    prompt: usize,
    generated: usize,
    outputs: usize,
}

impl Room {
    /// The room beside fed rows of `decoding` tokens. Those wait for the whole step, so while
    /// there are any, prompts get only a quarter of their room.
    pub fn beside(decoding: usize, capacity: &Capacity) -> Self {
        let share = if decoding == 0 { usize::MAX } else { capacity.prompt_tokens / 4 };
        let rest = capacity.outputs - decoding;
        let prompt = share.max(PAGE_TOKENS).min(capacity.prompt_tokens);
        Self { prompt, generated: rest, outputs: rest }
    }

    /// Where a chunk of `wanted` ends, if any fits. It is cut between pages where it can be, which
    /// keeps the kernels' tiles full, and otherwise at a multiple of `alignment`.
    pub fn cut(
        &self,
        wanted: Range<usize>,
        kind: Kind,
        scores: bool,
        alignment: usize,
    ) -> Option<usize> {
        let room = match kind {
            _ if self.outputs == 0 => 0,
            Kind::Prompt if scores => self.prompt.min(self.outputs),
            Kind::Prompt => self.prompt,
            Kind::Generated => self.generated,
        };
        let furthest = wanted.start + room;
        if furthest >= wanted.end {
            return Some(wanted.end);
        }
        let ends = [PAGE_TOKENS, alignment].map(|step| round_down(furthest, step));
        ends.into_iter().find(|&end| end > wanted.start)
    }

    pub fn spend(&mut self, input: &Input) {
        match input.kind() {
            Kind::Prompt => self.prompt -= input.positions(),
            Kind::Generated => self.generated -= input.positions(),
        }
        self.outputs -= input.outputs();
    }
}
