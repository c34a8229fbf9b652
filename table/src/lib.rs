//! The rows of embedding tables, in memory and in files. Internal to rowferry: no compatibility
//! promise, except for the files.
//!
//! Start at [`Table`]. It keeps its rows in `records`, whose `index` gives each id a slot in a
//! [`RowStore`], which is memory or, with `spill`, memory and a disk. `file` writes records to row
//! files and reads them back. `history` lets rows follow a dense optimizer without being touched.

#![allow(missing_docs)]

mod budget;
mod file;
mod history;
mod index;
mod optimizer;
mod pages;
mod placement;
mod records;
mod resources;
mod spec;
mod spill;
mod store;
mod table;

pub use budget::{MemoryCap, WhenFull};
pub use file::{Layer, RowFile, SortedRows, Source};
pub use optimizer::{Optimizer, Rule};
pub use pages::Pages;
pub use placement::{PARTITIONS, partition_of, partitions_of, shard_of};
pub use records::Piece;
pub use resources::Resources;
pub use spec::{NAME_BYTES, ROW_WIDTH, Spec, table_key};
pub use spill::{DiskUsage, LookAhead, check_spill_dir};
pub use store::{MemoryStore, RowStore};
pub use table::{Increment, Match, Norms, PAGE_BYTES, Table, Tail, Written};
