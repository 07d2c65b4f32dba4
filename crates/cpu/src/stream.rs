//! Fetching memory ahead of a kernel that reads it in order.

use crate::isa::{CACHE_LINE, Core};

/// About what a core can have in flight. Both less and more are slower.
const READ_AHEAD_BYTES: usize = 7168;

/// Consecutive bytes, and where the thread will read once they end.
#[derive(Clone, Copy)]
pub(crate) struct Stream<'a> {
    pub bytes: &'a [u8],
    pub next: *const u8,
}

impl Stream<'_> {
    /// Fetches the first bytes, which no [`ReadAhead`] will.
    pub fn start<C: Core>(self, c: C) {
        for line in self.bytes.chunks(CACHE_LINE).take(READ_AHEAD_BYTES / CACHE_LINE) {
            c.prefetch(line.as_ptr());
        }
    }
}

/// Bytes to fetch. A burst would stall a kernel, so it fetches them a part at a time.
#[derive(Clone, Copy)]
pub(crate) struct ReadAhead {
    start: *const u8,
    bytes: usize,
    /// The address at which the stream ends, until `start` has moved on to the `next`.
    end: usize,
    next: *const u8,
}

impl ReadAhead {
    /// What to fetch while working on the first `bytes` of `part` of a stream.
    #[inline(always)]
    pub fn new(stream: Stream<'_>, part: &[u8], bytes: usize) -> Self {
        let end = stream.bytes.as_ptr_range().end.addr();
        let mut ahead = Self { start: part.as_ptr(), bytes, end, next: stream.next };
        ahead.skip(READ_AHEAD_BYTES);
        ahead
    }

    /// Moves on to as many bytes again.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.skip(self.bytes);
    }

    #[inline(always)]
    pub fn skip(&mut self, bytes: usize) {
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
