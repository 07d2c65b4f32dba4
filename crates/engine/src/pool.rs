//! The cache pages that no sequence holds.

use volano_program::{PAGE_TOKENS, PageId};

pub(crate) struct PagePool {
    /// A stack, so that pages are used again before new memory is touched.
    free: Vec<PageId>,
}

impl PagePool {
    pub fn new(pages: usize) -> Self {
        Self { free: (0..pages as u32).rev().map(PageId).collect() }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// Extends `pages` to hold `positions`, or takes nothing and returns false.
    pub fn reserve(&mut self, pages: &mut Vec<PageId>, positions: usize) -> bool {
        let wanted = positions.div_ceil(PAGE_TOKENS).saturating_sub(pages.len());
        let left = self.free.len().checked_sub(wanted);
        left.map(|left| pages.extend(self.free.drain(left..).rev())).is_some()
    }

    /// Takes back pages that no queued step names.
    pub fn release(&mut self, pages: Vec<PageId>) {
        self.free.extend(pages.into_iter().rev());
    }
}
