//! What a sequence of a given program keeps, counted in pages.

use volano_program::{Capacity, Op, PAGE_TOKENS, Program};

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// Prompts may be cut at multiples of this.
    pub alignment: usize,
    pub is_recurrent: bool,
    /// Whether an image's tokens are placed by row and column, not by position.
    pub has_axes: bool,
    pub keeps_images_whole: bool,
    window: Option<usize>,
}

impl Layout {
    pub fn of(program: &Program) -> Self {
        let mut attentions = program.ops().iter().filter_map(Op::attention);
        Self {
            alignment: program.prompt_alignment(),
            is_recurrent: program.is_recurrent(),
            has_axes: attentions.any(|op| !op.rotary.axes.is_empty()),
            keeps_images_whole: program.keeps_images_whole(),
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

    /// The longest chunk that a sequence on its own is sure to find room and window pages for.
    pub fn longest_chunk(self, capacity: &Capacity) -> usize {
        if !self.has_window() || capacity.window_pages >= pages(self.longest(capacity)) {
            return capacity.prompt_tokens;
        }
        let spare = (capacity.window_pages - self.window_span()) * PAGE_TOKENS;
        // A chunk that starts between pages fills the one that the span counts.
        let own = if self.alignment == PAGE_TOKENS { PAGE_TOKENS } else { 1 };
        capacity.prompt_tokens.min(spare + own)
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
