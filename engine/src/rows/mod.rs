//! A batch's rows, from its ids to their gradient.
//!
//! `prefetch` deduplicates the ids and asks the shards. `fetched` expands the distinct rows into the
//! `layout` that a model wants, and merges the model's gradient back into a `gradient` for each.

mod fetched;
mod gradient;
mod layout;
mod prefetch;

pub use fetched::Rows;
pub use gradient::RowGradient;
pub use layout::{Bags, Layout};
pub use prefetch::{Prefetch, PreparedIds};
