//! Large allocations, and slices that threads write in parts.

use std::{marker::PhantomData, ops::Range, slice};

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapOptions};
use volano_program::BackendError;

use crate::isa::MAX_LANES;

/// Floats that fill a cache line, so that no vector straddles two and no two threads share one.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line([f32; MAX_LANES]);

/// Zeroed bytes that take up memory only once they are touched.
pub(crate) fn reserve(bytes: usize) -> Result<MmapMut, BackendError> {
    let memory = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    let memory = memory
        .map_err(|_| BackendError::OutOfMemory { device: "cpu".to_owned(), bytes: bytes as u64 })?;
    // Only a hint, which a kernel without huge pages declines.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// A mutable slice whose parts are interleaved among tasks in a way that borrows cannot express.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out parts, each to one thread.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    ///
    /// Parts that are in use at the same time must not overlap.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    #[inline]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies in the borrowed slice, and the caller has it alone.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// The first `len` elements of a buffer that grows to the most that it has held.
pub(crate) fn grown<T: Copy + Default>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    buffer.resize(buffer.len().max(len), T::default());
    &mut buffer[..len]
}
