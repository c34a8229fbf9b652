//! The command's setting for the C allocator. The library leaves its host's allocator alone.

#![allow(unsafe_code)]

/// Every step allocates and frees the same few megabytes. By default glibc hands them back to the
/// kernel in between, and the next step pays a page fault for every 4 KiB.
pub(crate) fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` only stores these numbers, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 20);
    }
}
