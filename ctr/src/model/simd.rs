//! Element-wise loops, compiled for the widest vectors that the CPU turns out to have.
//!
//! The compiler neither reorders nor fuses these operations, so all widths give the same bits.

#![allow(unsafe_code)]

/// Runs a block with the CPU's widest vectors. This reaches only the code that is inlined into
/// the block, hence the `#[inline(always)]` on what such blocks call.
///
/// Given a length, it also compiles the block for the usual values of that length. A short vector
/// then takes a few instructions and no loop.
macro_rules! vectorized {
    ($len:ident = $value:expr, $body:block) => {
        vectorized!({
            match $value {
                16 => {
                    let $len = 16;
                    $body
                }
                32 => {
                    let $len = 32;
                    $body
                }
                64 => {
                    let $len = 64;
                    $body
                }
                $len => $body,
            }
        })
    };
    ($body:block) => {
        simd::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorized;

#[inline(always)]
pub fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,bmi1,popcnt")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,bmi1,popcnt")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        if has_fused_multiply_add() {
            // SAFETY: the features were just detected.
            return unsafe { if has_avx512() { avx512(body) } else { avx2(body) } };
        }
    }
    body()
}

/// Whether `f32::mul_add` is one instruction inside a block.
#[inline(always)]
pub fn has_fused_multiply_add() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("popcnt");
    #[cfg(not(target_arch = "x86_64"))]
    cfg!(target_arch = "aarch64")
}

/// Whether a block has 32 registers of 16 values.
#[inline(always)]
pub fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Hints that `values[start..][..len]` is needed soon. It may be out of bounds.
#[inline(always)]
pub fn prefetch(values: &[f32], start: usize, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len).step_by(16) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has SSE, and a prefetch neither reads nor faults at any address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().wrapping_add(start + offset).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (values, start, len);
}

/// Replaces each value of `target` by `formula` of it and of the sources' values at its position.
#[inline(always)]
pub fn update<const SOURCES: usize>(
    target: &mut [f32],
    sources: [&[f32]; SOURCES],
    formula: impl Fn(f32, [f32; SOURCES]) -> f32,
) {
    // A plain loop is vectorized for long slices only, and an embedding vector is short.
    let (target, sources) = update_pieces::<16, SOURCES>(target, sources, &formula);
    if !target.is_empty() {
        let (target, sources) = update_pieces::<4, SOURCES>(target, sources, &formula);
        update_pieces::<1, SOURCES>(target, sources, &formula);
    }
}

/// Updates whole pieces of `N` values, and returns what is left of the slices.
#[inline(always)]
fn update_pieces<'a, 'b, const N: usize, const SOURCES: usize>(
    target: &'a mut [f32],
    mut sources: [&'b [f32]; SOURCES],
    formula: &impl Fn(f32, [f32; SOURCES]) -> f32,
) -> (&'a mut [f32], [&'b [f32]; SOURCES]) {
    let mut source_pieces: [&[[f32; N]]; SOURCES] = [&[]; SOURCES];
    for (pieces, source) in source_pieces.iter_mut().zip(&mut sources) {
        (*pieces, *source) = source[..target.len()].as_chunks();
    }
    let (pieces, rest) = target.as_chunks_mut::<N>();
    for (number, piece) in pieces.iter_mut().enumerate() {
        let mut values = *piece;
        for (lane, value) in values.iter_mut().enumerate() {
            let operands = std::array::from_fn(|source| source_pieces[source][number][lane]);
            *value = formula(*value, operands);
        }
        *piece = values;
        keep_pieces_apart();
    }
    (rest, sources)
}

/// Stops the compiler from vectorizing across the turns of a loop whose every turn already is one
/// vector. It would do so with gathers and scatters, at a tenth of the speed.
#[inline(always)]
fn keep_pieces_apart() {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there are no instructions.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

#[inline(always)]
pub fn copy(target: &mut [f32], source: &[f32]) {
    update(target, [source], |_, [source]| source);
}

#[inline(always)]
pub fn add(target: &mut [f32], source: &[f32]) {
    update(target, [source], |target, [source]| target + source);
}

#[inline(always)]
pub fn add_scaled(target: &mut [f32], scale: f32, source: &[f32]) {
    update(target, [source], |target, [source]| target + scale * source);
}

/// The sum of the products, in an order that depends on the length alone.
#[inline(always)]
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    let ((left, left_rest), (right, right_rest)) =
        (left.as_chunks::<16>(), right.as_chunks::<16>());
    for (left, right) in left.iter().zip(right) {
        update(&mut sums, [left, right], |sum, [left, right]| sum + left * right);
    }
    left_rest.iter().zip(right_rest).fold(total(sums), |sum, (left, right)| sum + left * right)
}

/// Adds up a power of two of lanes by halves, which takes fewer steps than one after another.
#[inline(always)]
pub fn total<const LANES: usize>(mut lanes: [f32; LANES]) -> f32 {
    let mut half = LANES / 2;
    while half > 0 {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
        half /= 2;
    }
    lanes.first().copied().unwrap_or(0.0)
}
