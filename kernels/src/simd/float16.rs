//! Conversions between `f32` and `f16`, which the compiler does not vectorise by itself.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::level::{Level, Simd};

/// Converts the array `$from` into `$to`, `$lanes` values at a time.
#[cfg(target_arch = "x86_64")]
macro_rules! convert {
    ($from:ident => $to:ident, $lanes:literal, $intrinsic:expr) => {{
        const { assert!(N.is_multiple_of($lanes)) };
        let from = $from.as_chunks::<$lanes>().0;
        let to = $to.as_chunks_mut::<$lanes>().0;
        for vector in 0..N / $lanes {
            // SAFETY: a `Simd` exists only for a level that this CPU has, and each use below names
            // an intrinsic of the level that it matched. Any bits are a valid vector, and a valid
            // array of floats.
            #[allow(clippy::missing_transmute_annotations, reason = "the intrinsic has the types")]
            unsafe {
                to[vector] = std::mem::transmute($intrinsic(std::mem::transmute(from[vector])));
            }
        }
    }};
}

impl Simd {
    #[inline(always)]
    pub(crate) fn widen_f16<const N: usize>(self, narrow: [f16; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        match self.0 {
            Level::Baseline => narrow.convert_to_f32_slice(&mut wide),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => convert!(narrow => wide, 8, _mm256_cvtph_ps),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => convert!(narrow => wide, 16, _mm512_cvtph_ps),
        }
        wide
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    pub(crate) fn narrow_f16<const N: usize>(self, wide: [f32; N]) -> [f16; N] {
        let mut narrow = [f16::ZERO; N];
        match self.0 {
            Level::Baseline => narrow.convert_from_f32_slice(&wide),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => {
                convert!(wide => narrow, 8, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>)
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => {
                convert!(wide => narrow, 16, _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>)
            }
        }
        narrow
    }
}
