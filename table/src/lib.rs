//! The rows of embedding tables, in memory and in files. Internal to rowferry: no compatibility
//! promise, except for the files.
//!
//! Start at [`Table`]. It keeps its rows in `records`, whose `index` gives each id a slot in a
//! [`RowStore`]. `file` writes records to row files and reads them back. `history` lets rows
//! follow a dense optimizer without being touched.

#![allow(missing_docs)]

mod budget;
mod file;
mod history;
mod index;
mod optimizer;
mod pages;
mod placement;
mod records;
mod spec;
mod store;
mod table;

pub use budget::{MemoryCap, WhenFull};
pub use file::{Layer, RowFile, SortedRows, Source};
pub use optimizer::{Optimizer, Rule};
pub use pages::Pages;
pub use placement::{PARTITIONS, partition_of, partitions_of, shard_of};
pub use records::Piece;
pub use spec::{NAME_BYTES, ROW_WIDTH, Spec, table_key};
pub use store::{MemoryStore, RowStore};
pub use table::{Increment, Match, Norms, PAGE_BYTES, Resources, Table, Tail, Written};
