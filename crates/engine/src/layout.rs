//! What a sequence of a given program keeps, counted in pages.

use volano_program::{Capacity, PAGE_TOKENS, Program};

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// Prompts may be cut at multiples of this.
    pub alignment: usize,
    pub is_recurrent: bool,
    window: Option<usize>,
}

impl Layout {
    pub fn of(program: &Program) -> Self {
        Self {
            alignment: program.prompt_alignment(),
            is_recurrent: program.is_recurrent(),
            window: program.window(),
        }
    }

    pub fn has_window(self) -> bool {
        self.window.is_some()
    }

    /// The window pages that a sequence needs to go on: those behind it, and the one that it writes.
    pub fn window_span(self) -> usize {
        self.window.map_or(0, |window| pages(window - 1) + 1)
    }

    /// The first window page that any position in page `page` sees.
    pub fn window_start(self, page: usize) -> usize {
        page - self.window_span().saturating_sub(1).min(page)
    }

    /// The longest sequence that the pools of `capacity` can take on their own.
    pub fn longest(self, capacity: &Capacity) -> usize {
        let slides = capacity.window_pages >= self.window_span();
        let pages = if slides { capacity.pages } else { capacity.pages.min(capacity.window_pages) };
        capacity.context.min(pages * PAGE_TOKENS)
    }
}

/// The pages that hold this many positions.
pub(crate) fn pages(positions: usize) -> usize {
    positions.div_ceil(PAGE_TOKENS)
}

/// `position`, rounded down to a multiple of `step`.
pub(crate) fn round_down(position: usize, step: usize) -> usize {
    position - position % step
}
