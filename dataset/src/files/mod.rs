//! Many files as one table. `paths` finds them, `resolve` matches the flags to their columns, and
//! `data_file` encodes the rows of one.

mod data_file;
mod encoder;
mod input;
mod lakehouse;
mod layout;
mod paths;
mod resolve;
mod skipped;

pub(crate) use data_file::{CHECKED_ROWS, DataFile, RowBuffer};
pub(crate) use encoder::Encoder;
pub(crate) use input::Input;
pub(crate) use layout::{FileLayout, Run, runs};
pub use paths::MODEL_CONFIG_FILE;
pub(crate) use paths::expand;
pub(crate) use resolve::resolve;
pub use skipped::SkippedRows;
