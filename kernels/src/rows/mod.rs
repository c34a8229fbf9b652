//! Kernels on a table's ids and rows: dedupe, initialise, gather, scatter, pool and score.

mod chunks;
mod dedupe;
#[allow(unsafe_code)]
mod fresh;
mod gather;
mod hash;
mod initial;
mod pool;
mod scores;
mod strided;

pub(crate) use chunks::Chunks;
pub use dedupe::{Deduper, dedupe};
pub use fresh::Fresh;
pub(crate) use fresh::build_in_parts;
pub use gather::{ABSENT, gather, scatter, scatter_add};
pub(crate) use gather::{gather_strided, prefetch_ahead, scatter_add_strided};
pub use hash::mix64;
pub use initial::{Distribution, QUANTILE, initial_rows};
pub use pool::{Bagging, Pooling, pool_backward};
pub(crate) use pool::{pool_backward_strided, pool_from};
pub use scores::score_rows;
pub use strided::strided_len;
