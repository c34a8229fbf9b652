//! Hints to the CPU and the compiler, which change only timing.

const CACHE_LINE_BYTES: usize = 64;

/// Beyond this many bytes of one span, the CPU's own prefetcher has seen the pattern.
const LONGEST_SPAN_BYTES: usize = 8 * CACHE_LINE_BYTES;

/// Asks the CPU to start loading the cache line at `address`, valid or not.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    hint(address.cast());
}

/// Prefetches `values[start..][..len]`. A span that is out of bounds is harmless.
#[inline(always)]
pub(crate) fn prefetch_span<T>(values: &[T], start: usize, len: usize) {
    let first = values.as_ptr().wrapping_add(start).cast::<u8>();
    let last = (len.saturating_sub(1) * size_of::<T>()).min(LONGEST_SPAN_BYTES);
    let mut offset = 0;
    while offset < last {
        hint(first.wrapping_add(offset));
        offset += CACHE_LINE_BYTES;
    }
    // A span need not start on a line, so it may reach into one more.
    hint(first.wrapping_add(last));
}

/// Prefetches one line for each 16 values of `values[start..][..len]`, however long or out of bounds.
#[inline(always)]
pub(crate) fn prefetch_lines(values: &[f32], start: usize, len: usize) {
    for offset in (0..len).step_by(CACHE_LINE_BYTES / size_of::<f32>()) {
        prefetch(values.as_ptr().wrapping_add(start + offset));
    }
}

/// How far ahead of a pass over memory its lines are requested.
const STREAM_AHEAD_BYTES: usize = 1024;

/// Prefetches the `BLOCK` bytes that a pass now at `start` reaches soon. It stays inside `bytes`,
/// since what follows may be another core's to write.
#[inline(always)]
pub(crate) fn prefetch_ahead_in_stream<const BLOCK: usize>(
    bytes: &[u8],
    start: usize,
    will_write: bool,
) {
    if let Some(block) = bytes.get(start + STREAM_AHEAD_BYTES..start + STREAM_AHEAD_BYTES + BLOCK) {
        for line in 0..BLOCK / CACHE_LINE_BYTES {
            let address = block.as_ptr().wrapping_add(line * CACHE_LINE_BYTES);
            if will_write { hint_for_writing(address) } else { hint(address) }
        }
    }
}

/// A line fetched for reading has to be asked for again before it can be written.
#[inline(always)]
fn hint_for_writing(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch neither reads nor faults, and CPUs without this one treat it as a no-op.
    unsafe {
        std::arch::asm!(
            "prefetchw [{address}]",
            address = in(reg) address,
            options(nostack, readonly, preserves_flags),
        );
    }
    #[cfg(not(target_arch = "x86_64"))]
    hint(address);
}

#[inline(always)]
fn hint(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch neither reads nor faults at any address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch neither reads nor faults at any address.
    unsafe {
        std::arch::asm!(
            "prfm pldl1keep, [{address}]",
            address = in(reg) address,
            options(nostack, readonly, preserves_flags),
        );
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Stops the compiler from vectorizing across the iterations of a loop in which each already is one
/// vector. It would do so with gathers and scatters, at a tenth of the speed.
#[inline(always)]
pub(super) fn no_loop_vectorization() {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there are no instructions.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}
