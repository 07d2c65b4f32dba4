//! Has glibc's allocator give free memory back to the system. With any other, these do nothing.

/// Returns what the allocator holds free. glibc keeps whatever lies below a live block, and after
/// a tokenizer is built that is more than a tenth of a small model.
pub(crate) fn release_garbage() {
    // SAFETY: it takes the allocator's own locks, and touches no block that is in use.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has the whole process return large blocks as they are freed, which suits one that runs for long.
/// Otherwise glibc raises its thresholds, and each thread's arena keeps the most that it ever held.
pub fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        /// What both start at.
        const BYTES: i32 = 128 << 10;
        // SAFETY: it only stores a number, which glibc itself changes while other threads allocate.
        unsafe { libc::mallopt(threshold, BYTES) };
    }
}
