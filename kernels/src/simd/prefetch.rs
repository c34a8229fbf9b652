//! Hints that memory will be needed soon.

const CACHE_LINE_BYTES: usize = 64;

/// Beyond this many bytes of one span, the CPU's own prefetcher has seen the pattern.
const LONGEST_SPAN_BYTES: usize = 8 * CACHE_LINE_BYTES;

/// Asks the CPU to start loading the cache line at `address`, valid or not. It changes only timing.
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
