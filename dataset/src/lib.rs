//! Internal to rowferry: click logs and tables as batches of 64-bit ids, read in bounded memory.
//!
//! Start at [`Dataset`], which training reads, or at [`Scan`], which scoring reads. Below them,
//! `formats` gives a file's rows as cells, `header` names the columns, `columns` turns a cell into
//! an id, `files` applies those to a table of many files, and `batching` shuffles the rows and
//! divides them among the workers. `docs/data.md` is the manual.

#![allow(missing_docs)]

mod batching;
mod columns;
mod dataset;
mod demo;
mod error;
mod files;
mod formats;
mod header;
mod limits;
mod scan;
mod statistics;
#[cfg(test)]
mod tests;

pub use batching::{Batch, Batches, SHUFFLE_WINDOW, Worker};
pub use columns::{Columns, Field, FieldKind, Purpose};
pub use dataset::{Dataset, Source, check};
pub use error::DataError;
pub use files::{MODEL_CONFIG_FILE, SkippedRows};
pub use scan::{Chunk, IgnoredRows, InputRow, Scan};
pub use statistics::Profile;
