//! Embedding tables, whose rows live on the parameter servers: declaring one, and changing, reading or
//! removing it outside a step. `rows` fetches from it.

mod builder;
mod handle;
mod queries;
mod removal;
mod spilling;

pub use builder::{Initializer, TableBuilder, WhenFull, declare_table};
pub(crate) use handle::select;
pub use handle::{Page, Table, TableState, TableSummary};
pub use queries::{Match, Metric, Norms};
pub use spilling::DiskUsage;
