//! Click logs as batches of 64-bit ids, streamed in bounded memory. `docs/data.md` is the manual.
//!
//! From the bottom up: `formats` gives a file's rows as cells, `header`, `flags` and `layout` say
//! what each column is for, and `file` turns cells into ids by the rules in `tokens`. `census`
//! numbers the rows of all `files`, and `demo` is a second source. A `dataset` is either, and
//! `batches` shuffles and shares out its rows. `scan` reads files straight through, for scoring.

mod batches;
mod census;
mod columns;
mod dataset;
mod demo;
mod doubts;
mod error;
mod file;
mod files;
mod flags;
mod formats;
mod header;
mod layout;
mod paths;
mod profile;
mod random;
mod scan;
mod skipped;
#[cfg(test)]
mod tests;
mod tokens;
mod warnings;

pub use batches::{Batch, Batches, SHUFFLE_WINDOW, Share};
pub use columns::{Columns, Purpose};
pub use dataset::{Dataset, Source, check};
pub use error::DataError;
pub use profile::Profile;
pub use scan::{Chunk, Omissions, Scan};
pub use skipped::Skipped;
pub use tokens::{Field, FieldKind};
