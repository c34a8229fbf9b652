//! The instruction sets that this CPU has, and the one that kernels use.

use std::cell::Cell;
use std::sync::LazyLock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Level {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// Proof that this CPU has an instruction set. Inside `dispatch!` it is a constant.
#[derive(Clone, Copy)]
pub(crate) struct Simd(pub(super) Level);

/// The levels that this CPU has, narrowest first.
static SUPPORTED: LazyLock<Vec<Level>> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("popcnt")
    {
        if is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
        {
            return vec![Level::Baseline, Level::Avx2, Level::Avx512];
        }
        return vec![Level::Baseline, Level::Avx2];
    }
    vec![Level::Baseline]
});

thread_local! {
    /// One of `SUPPORTED`, while `at_each_simd_level` runs.
    static CHOSEN: Cell<Option<Level>> = const { Cell::new(None) };
}

impl Simd {
    /// The widest level, unless a test has chosen another.
    pub(crate) fn current() -> Self {
        Self(CHOSEN.get().unwrap_or_else(|| SUPPORTED[SUPPORTED.len() - 1]))
    }

    #[inline(always)]
    pub(crate) fn level(self) -> Level {
        self.0
    }

    /// Whether `f32::mul_add` is one instruction.
    #[inline(always)]
    pub(crate) fn has_fma(self) -> bool {
        self.0 != Level::Baseline || cfg!(target_arch = "aarch64")
    }

    /// Whether there are 32 registers of 16 values.
    pub(crate) fn has_avx512(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self.0 == Level::Avx512;
        #[cfg(not(target_arch = "x86_64"))]
        false
    }
}

/// The instruction set that kernels use on this CPU: `avx512`, `avx2` or `baseline`.
pub fn simd_level() -> &'static str {
    match Simd::current().level() {
        Level::Baseline => "baseline",
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => "avx2",
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => "avx512",
    }
}

/// Runs `body` once at each level that this CPU has, for tests and benchmarks. The level holds on
/// this thread and, inside [`Executor::install`](crate::Executor::install), on all of the executor's.
pub fn at_each_simd_level(mut body: impl FnMut()) {
    struct Restore(Option<Level>);

    impl Drop for Restore {
        fn drop(&mut self) {
            choose(self.0);
        }
    }

    let _restore = Restore(CHOSEN.get());
    for &level in SUPPORTED.iter() {
        choose(Some(level));
        body();
    }
}

fn choose(level: Option<Level>) {
    CHOSEN.set(level);
    if rayon::current_thread_index().is_some() {
        rayon::broadcast(|_| CHOSEN.set(level));
    }
}
