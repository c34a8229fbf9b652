//! Compiles a kernel once for each instruction set, and runs the right copy.
//!
//! A kernel is ordinary Rust in a closure. An instruction set reaches only the code that is inlined
//! into it, hence `#[inline(always)]` on what kernels call. Leaving one out costs speed, never
//! correctness.

use super::level::{Level, Simd};

/// Runs a closure that takes a [`Simd`], compiled for the current level.
macro_rules! dispatch {
    ($($kernel:tt)+) => {
        $crate::simd::run(#[inline(always)] $($kernel)+)
    };
}

/// Like `dispatch!`, for a closure that takes the width of a table's rows. For the usual widths
/// that is a constant, so that a row becomes straight-line code.
macro_rules! dispatch_rows {
    ($width:expr, $($kernel:tt)+) => {
        $crate::simd::dispatch_dim!(@usual [1, 16, 17, 64], $width, $($kernel)+)
    };
}

/// The same, for the usual lengths of an embedding vector or a narrow layer.
macro_rules! dispatch_dim {
    (@usual [$($usual:literal),+], $len:expr, $($kernel:tt)+) => {{
        #[inline(always)]
        fn specialize(len: usize, kernel: impl FnOnce(usize)) {
            $crate::simd::dispatch!(|_| match len {
                $($usual => kernel($usual),)+
                _ => kernel(len),
            })
        }
        specialize($len, #[inline(always)] $($kernel)+)
    }};
    ($dim:expr, $($kernel:tt)+) => {
        $crate::simd::dispatch_dim!(@usual [16, 32, 64], $dim, $($kernel)+)
    };
}

pub(crate) use {dispatch, dispatch_dim, dispatch_rows};

#[inline(always)]
pub(crate) fn run<R>(kernel: impl FnOnce(Simd) -> R) -> R {
    #[inline(never)]
    fn baseline<R>(kernel: impl FnOnce(Simd) -> R) -> R {
        kernel(Simd(Level::Baseline))
    }

    // With `fma`, the compiler still fuses only where the source says `mul_add`.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,f16c,fma,bmi1,popcnt")]
    fn avx2<R>(kernel: impl FnOnce(Simd) -> R) -> R {
        kernel(Simd(Level::Avx2))
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,f16c,fma,bmi1,popcnt,avx512f,avx512bw,avx512dq,avx512vl")]
    fn avx512<R>(kernel: impl FnOnce(Simd) -> R) -> R {
        kernel(Simd(Level::Avx512))
    }

    match Simd::current().level() {
        Level::Baseline => baseline(kernel),
        // SAFETY: a `Simd` exists only for a level whose features were detected.
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => unsafe { avx2(kernel) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => unsafe { avx512(kernel) },
    }
}
