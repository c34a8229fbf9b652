//! Internal to rowferry: click logs and tables as batches of 64-bit ids, read in bounded memory.
//!
//! Start at [`Dataset`], which training reads, or at [`Scan`] and [`RequestReader`], which
//! scoring reads. Below them,
//! `formats` gives a file's rows as cells, `header` names the columns, `columns` turns a cell into
//! an id, and `files` applies those to a table of many files. `loading` has the workers parse them
//! into `scratch`, and `batching` shuffles the rows and divides them among the workers.
//! `docs/data.md` and `docs/columns.md` are the manual.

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
mod loading;
mod passes;
mod request;
mod scan;
mod scratch;
mod source;
mod statistics;
#[cfg(test)]
mod tests;

pub use batching::{Batch, Batches, Order, SHUFFLE_WINDOW, Worker};
pub use columns::{Columns, DateOrder, Field, FieldKind, Flags, LineStart, Purpose, Rates};
pub use dataset::{DATA_OF_VERSION_1, Dataset};
pub use encoding_rs::Encoding;
pub use error::DataError;
pub use files::{MODEL_CONFIG_FILE, SkippedRows};
pub use loading::{Alone, Peers};
pub use passes::Replay;
pub use request::{BadRequest, RequestReader};
pub use scan::{Chunk, IgnoredRows, InputRow, Scan};
pub use source::{Files, Source};
pub use statistics::{Coverage, Judgement, Profile};
