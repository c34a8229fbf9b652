//! Holds each kernel to a plain scalar twin, bit for bit at every SIMD level that this CPU has, and
//! to values worked out elsewhere.

mod convert;
mod dedupe;
mod executor;
mod initial;
mod inputs;
mod matmul;
mod nn;
mod optimizers;
mod reduce;
mod rows;
mod threads;
