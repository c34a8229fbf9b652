//! Matrix products and the transpose. Start at `product`, which picks a kernel and shares the work.
//!
//! # Bits
//! At the AVX2 and AVX-512 levels, if `right` and `target` are row-major, each result is one chain
//! of fused multiply-adds in the order of the inner dimension, so both levels give the same bits.
//! Otherwise ndarray computes the dense product, which agrees only within rounding. The thread
//! count never changes a bit.
//!
//! # Threads
//! Inside [`Executor::install`](crate::Executor::install), a product shares its work among the
//! executor's threads. On a thread of no rayon pool it runs on that thread alone.

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod microkernel;
mod mode;
mod product;
mod sparse;
#[allow(unsafe_code)]
mod transpose;

pub use mode::Mode;
pub use product::{multiply, multiply_sparse};
pub use transpose::transpose;
