//! One shard of one table. `rows` has [`Table`] with its reads, `update` its steps, and `edits` the
//! changes between them. `admission` decides which ids get a row, `passes` go over all rows, and
//! `saving`, `increment` and `handover` move them through files. `mirror` copies them to a replica.
//! `spilling` has what only a table with rows on a disk does.

mod admission;
mod edits;
mod handover;
mod increment;
mod mirror;
mod passes;
mod rows;
mod saving;
mod slot_cache;
mod spilling;
mod update;

pub use increment::Increment;
pub use mirror::Tail;
pub use passes::{Match, Norms};
pub use rows::{PAGE_BYTES, Table, Written};
