//! Fetching weights ahead of the kernel, from one strip into the next.

use crate::isa::{CACHE_LINE, Core};

/// How far ahead of the kernel weights are fetched.
const READ_AHEAD_BYTES: usize = 7168;

/// A strip's bytes, and where the thread will read once they end.
#[derive(Clone, Copy)]
pub(crate) struct Strip<'a> {
    pub bytes: &'a [u8],
    pub next: *const u8,
}

/// Weights to fetch. A burst would stall a decoder, so it fetches them a part at a time.
#[derive(Clone, Copy)]
pub(super) struct ReadAhead {
    start: *const u8,
    bytes: usize,
    /// The address at which the strip ends, until `start` has moved on to the `next`.
    end: usize,
    next: *const u8,
}

impl ReadAhead {
    /// What to fetch while working on the first `bytes` of `part` of a strip.
    #[inline(always)]
    pub fn new(strip: Strip<'_>, part: &[u8], bytes: usize) -> Self {
        let end = strip.bytes.as_ptr_range().end.addr();
        let mut ahead = Self { start: part.as_ptr(), bytes, end, next: strip.next };
        ahead.skip(READ_AHEAD_BYTES);
        ahead
    }

    /// Moves on to as many bytes again.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.skip(self.bytes);
    }

    #[inline(always)]
    fn skip(&mut self, bytes: usize) {
        self.start = self.start.wrapping_add(bytes);
        if self.start.addr() >= self.end {
            (self.start, self.end) =
                (self.next.wrapping_add(self.start.addr() - self.end), usize::MAX);
        }
    }

    #[inline(always)]
    pub fn fetch<C: Core>(self, c: C, part: usize, parts: usize) {
        let lines = self.bytes.div_ceil(CACHE_LINE);
        let share = lines.div_ceil(parts);
        for line in 0..share {
            if part * share + line < lines {
                c.prefetch(self.start.wrapping_add((part * share + line) * CACHE_LINE));
            }
        }
    }
}
