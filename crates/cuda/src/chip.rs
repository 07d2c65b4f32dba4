//! The facts about a GPU that shape its kernels.

/// A model of GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chip {
    /// Compute capability times ten, such as 90.
    pub capability: u32,
    /// Streaming multiprocessors.
    pub processors: usize,
    /// The most shared memory that one block may have, in bytes.
    pub shared_bytes: usize,
}

/// Room for a kernel's static shared memory, and for what the driver keeps of each block's.
const STATIC_SHARED_BYTES: usize = 3 << 10;

impl Chip {
    /// Whether a kernel can start before the one that it depends on ends.
    pub(crate) fn overlaps_kernels(self) -> bool {
        self.capability >= 90
    }

    pub(crate) fn warps_that_multiply_together(self) -> usize {
        if self.capability == 90 { 4 } else { 1 }
    }

    /// Whether two blocks can share what they fetch, and multiply as the paired kernel does.
    pub(crate) fn pairs_processors(self) -> bool {
        self.capability == 90
    }

    /// NVRTC's name for it. Hopper's own matrix instructions need the `a` target.
    pub(crate) fn architecture(self) -> String {
        format!("sm_{}{}", self.capability, if self.capability == 90 { "a" } else { "" })
    }

    /// Dynamic shared memory for a block that has a processor to itself.
    pub(crate) fn whole_budget(self) -> usize {
        self.shared_bytes - STATIC_SHARED_BYTES
    }

    /// For a kernel whose blocks take `jobs` in turn. Two fit on a processor, but one leaves room
    /// for the next kernel.
    pub(crate) fn blocks_for(self, jobs: usize) -> usize {
        if jobs > self.processors { 2 * self.processors } else { self.processors }
    }

    /// The least dynamic shared memory with which three blocks do not fit on a processor. A kernel
    /// with one block for each asks for this much, or two blocks of the next would share one.
    pub(crate) fn place_holding_bytes(self) -> usize {
        if self.overlaps_kernels() { self.shared_bytes / 3 + 1024 } else { 0 }
    }

    /// Dynamic shared memory for each of `blocks` on one processor, on chips that have enough for two.
    pub(crate) fn budget_among(self, blocks: usize) -> usize {
        let share = |blocks: usize| self.shared_bytes / blocks - STATIC_SHARED_BYTES;
        share(if self.overlaps_kernels() && share(2) >= 96 << 10 { blocks } else { 1 })
    }

    /// For a block that leaves room for the next kernel's.
    pub(crate) fn neighbourly_budget(self) -> usize {
        self.budget_among(2)
    }
}
