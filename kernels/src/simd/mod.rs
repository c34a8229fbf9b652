//! Picks the instruction set at run time. All `unsafe` for the CPU is in this folder.
//!
//! A kernel is ordinary Rust in a closure. [`dispatch`] compiles it once for each instruction set,
//! which reaches only code that is inlined into it: hence `#[inline(always)]` on those closures and
//! on what they call. Leaving one out costs speed, never correctness.

mod float16;
mod fresh;
mod prefetch;

use std::cell::Cell;
use std::sync::LazyLock;

pub use fresh::Fresh;
pub(crate) use fresh::build_in_parts;
pub use prefetch::prefetch;
pub(crate) use prefetch::{prefetch_ahead_in_stream, prefetch_span};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// Proof that this CPU has an instruction set. Inside [`dispatch`] it is a constant.
#[derive(Clone, Copy)]
pub(crate) struct Simd(Level);

/// The levels that this CPU has, narrowest first.
static SUPPORTED: LazyLock<Vec<Level>> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        let avx512 = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let mut levels = vec![Level::Baseline, Level::Avx2];
        levels.extend(avx512.then_some(Level::Avx512));
        return levels;
    }
    vec![Level::Baseline]
});

thread_local! {
    /// One of `SUPPORTED`, while `at_each_simd_level` runs on this thread.
    static CHOSEN: Cell<Option<Level>> = const { Cell::new(None) };
}

fn level() -> Level {
    CHOSEN.get().unwrap_or_else(|| SUPPORTED[SUPPORTED.len() - 1])
}

/// The instruction set that kernels use on this CPU: `avx512`, `avx2` or `baseline`.
pub fn simd_level() -> &'static str {
    match level() {
        Level::Baseline => "baseline",
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => "avx2",
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => "avx512",
    }
}

/// Runs `body` once at each level that this CPU has, for tests and benchmarks. Work that a kernel
/// hands to other threads stays at the widest level.
pub fn at_each_simd_level(mut body: impl FnMut()) {
    struct Restore(Option<Level>);

    impl Drop for Restore {
        fn drop(&mut self) {
            CHOSEN.set(self.0);
        }
    }

    for &level in SUPPORTED.iter() {
        let _restore = Restore(CHOSEN.replace(Some(level)));
        body();
    }
}

/// Runs `kernel`, compiled for the widest instruction set that this CPU has.
#[inline(always)]
pub(crate) fn dispatch<R>(kernel: impl FnOnce(Simd) -> R) -> R {
    #[inline(never)]
    fn baseline<R>(kernel: impl FnOnce(Simd) -> R) -> R {
        kernel(Simd(Level::Baseline))
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,f16c")]
    fn avx2<R>(kernel: impl FnOnce(Simd) -> R) -> R {
        kernel(Simd(Level::Avx2))
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    fn avx512<R>(kernel: impl FnOnce(Simd) -> R) -> R {
        kernel(Simd(Level::Avx512))
    }

    match level() {
        Level::Baseline => baseline(kernel),
        // SAFETY: `level` returns only what is in `SUPPORTED`, which found these features.
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => unsafe { avx2(kernel) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => unsafe { avx512(kernel) },
    }
}
