//! Kernels on flat buffers, as the collectives use them: copy, convert and reduce.

mod accumulator;
mod convert;
mod copy;
mod reduce;

pub use convert::{first_beyond, first_non_finite, largest_magnitude, narrow, scale, widen};
pub use copy::copy;
pub use reduce::{Part, Reduction, reduce, shares};
