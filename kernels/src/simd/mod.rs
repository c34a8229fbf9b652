//! Picks the instruction set at run time.
//!
//! `level` finds what the CPU has, `dispatch` compiles a kernel for each level, and `lanes` is the
//! loop that most kernels share.

#[allow(unsafe_code)]
mod dispatch;
#[allow(unsafe_code)]
mod float16;
#[allow(unsafe_code)]
mod hints;
mod lanes;
mod level;

pub(crate) use dispatch::{dispatch, dispatch_dim, dispatch_rows, run};
pub use hints::prefetch;
pub(crate) use hints::{prefetch_ahead_in_stream, prefetch_lines, prefetch_span};
pub(crate) use lanes::{add, add_scaled, assign, dot, map, total, update};
#[cfg(target_arch = "x86_64")]
pub(crate) use level::Level;
pub(crate) use level::Simd;
pub use level::{at_each_simd_level, simd_level};
