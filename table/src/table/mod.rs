//! One shard of one table. `rows` has [`Table`] with its reads and updates, `admission` decides
//! which ids get a row, and `saving` and `handover` move rows through files.

mod admission;
mod handover;
mod rows;
mod saving;
mod slot_cache;

pub use rows::{PAGE_BYTES, Resources, Table, Written};
