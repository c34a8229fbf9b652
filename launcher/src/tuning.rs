//! The command's settings for the C allocator and the scheduler. The library leaves its host's alone.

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

/// Hands back what was freed in the middle of the heap, which glibc never does by itself.
pub(crate) fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only free memory, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Keeps a thread that wakes from interrupting another of this process, whose cache it would spoil.
/// It holds for this thread and those that it starts, unless the user has chosen a policy.
pub(crate) fn schedule_for_throughput() {
    // SAFETY: the parameters are plain integers, which the call only reads. Failure costs only speed.
    unsafe {
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
    }
}
