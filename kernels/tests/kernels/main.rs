//! Holds each kernel to a plain scalar twin, bit for bit at every SIMD level that this CPU has, and
//! to values worked out elsewhere.

mod convert;
mod crew;
mod dedupe;
mod initial;
mod inputs;
mod optimizers;
mod reduce;
mod rows;
mod threads;
