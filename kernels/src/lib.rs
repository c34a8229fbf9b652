//! Arithmetic on buffers and rows: reduce, convert, dedupe, gather, pool, initialise and optimize.
//!
//! Every kernel gives the same bits at any SIMD level and thread count. Vector lanes and threads
//! only ever take different outputs; the operations behind one output keep their order, and a
//! multiply is never fused with an add. Only the sign and payload of a NaN are left open, as Rust
//! leaves them. `tests/` holds each kernel to a plain scalar twin.
//!
//! Start reading at `simd/mod.rs`, which picks the instruction set, and `lanes.rs`, the loop that
//! most kernels share. Callers check sizes at the door, so a mismatch here is a panic. `cuda` has
//! the GPU's side.
//!
//! This crate is internal and makes no compatibility promise.

mod convert;
mod copy;
#[allow(unsafe_code)]
pub mod cuda;
mod dedupe;
mod executor;
mod hash;
mod initial;
mod lanes;
mod optimizers;
mod pool;
mod reduce;
mod row_rules;
mod rows;
mod shares;
#[allow(unsafe_code)]
mod simd;

pub use convert::{first_beyond, first_non_finite, narrow, scale, widen};
pub use copy::copy;
pub use dedupe::{Deduper, dedupe};
pub use executor::{Executor, block_rows};
pub use hash::mix64;
pub use initial::{Distribution, initial_rows};
pub use optimizers::{Adam, adagrad, adam, sgd};
pub use pool::{Bagging, Pooling, pool_backward};
pub use reduce::{Part, Reduction, reduce};
pub use row_rules::{RowRule, update_rows};
pub use rows::{ABSENT, gather, scatter, scatter_add};
pub use shares::shares;
pub use simd::{Fresh, at_each_simd_level, prefetch, simd_level};
