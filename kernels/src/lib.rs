//! All of rowferry's arithmetic: on buffers, on a table's rows, in optimizers, and in the model.
//!
//! Every kernel gives the same bits at any thread count, and all but the products of [`matmul`] at
//! any SIMD level. Vector lanes and threads only ever take different outputs; the operations behind
//! one output keep their order, and only the products fuse a multiply with an add. The sign and
//! payload of a NaN are left open, as Rust leaves them. `tests/` holds each kernel to a plain scalar
//! twin.
//!
//! Start reading at `simd`, which picks the instruction set and has the loop that most kernels
//! share. Callers check sizes first, so a mismatch here is a panic. `cuda` has the GPU's side.
//!
//! This crate is internal and makes no compatibility promise.

#![allow(missing_docs)]

mod buffers;
#[allow(unsafe_code)]
pub mod cuda;
mod executor;
pub mod matmul;
pub mod nn;
mod optimizers;
mod rows;
mod simd;

pub use buffers::*;
pub use executor::{Executor, block_rows};
pub use optimizers::*;
pub use rows::*;
pub use simd::{at_each_simd_level, prefetch, simd_level};
