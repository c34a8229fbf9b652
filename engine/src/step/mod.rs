//! One synchronous update.
//!
//! A `round` updates rows on the shards, and is the only way in which row gradients leave a rank. A
//! [`Step`], in `open`, is a round together with the allreduces of `dense` weights. `held` is its
//! second half, if the gradient's norm decides what happens.

mod dense;
mod held;
mod open;
mod round;

pub use dense::Dense;
pub(crate) use dense::{Arrays, DenseCopy};
pub use held::HeldStep;
pub use open::Step;
pub use round::{HeldRound, Round};
