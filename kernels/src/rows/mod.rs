//! Kernels on a table's ids and rows: dedupe, initialise, gather, scatter, pool and score.

mod dedupe;
#[allow(unsafe_code)]
mod fresh;
mod gather;
mod hash;
mod initial;
mod pool;
mod scores;

pub use dedupe::{Deduper, dedupe};
pub use fresh::Fresh;
pub(crate) use fresh::build_in_parts;
pub(crate) use gather::prefetch_ahead;
pub use gather::{ABSENT, gather, scatter, scatter_add};
pub use hash::mix64;
pub use initial::{Distribution, initial_rows};
pub(crate) use pool::pool_from;
pub use pool::{Bagging, Pooling, pool_backward};
pub use scores::score_rows;
