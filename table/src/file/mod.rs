//! One shard of one table as a safetensors file. `docs/checkpoints.md` specifies it.
//!
//! Records are grouped by partition, and each group has its own checksum. So a shard of another
//! job reads and checks just the partitions that it owns.

mod layout;
mod read;
mod sorted;
mod write;

pub use layout::{Layer, RowFile};
pub use read::Source;
pub(crate) use read::{apply, load};
pub use sorted::SortedRows;
pub(crate) use write::write;
