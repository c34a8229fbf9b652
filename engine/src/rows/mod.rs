//! A batch's rows, from its ids to their gradient.
//!
//! `prepared` deduplicates the ids, and `prefetch` asks the shards. `fetched` expands the distinct
//! rows into the `layout` that a model wants. The model's gradient becomes a `gradient` for each.

mod fetched;
mod gradient;
mod layout;
mod prefetch;
mod prepared;

pub use fetched::{RowPieces, Rows};
pub use gradient::RowGradient;
pub use layout::{Bags, Layout};
pub use prefetch::Prefetch;
pub use prepared::PreparedIds;
