//! Many files as one table. `file_set` opens and checks them, `data_file` encodes the rows of
//! one, and `index` counts and numbers the rows of all.

mod data_file;
mod file_set;
mod format_warnings;
mod index;
mod layout;
mod paths;
mod resolve;
mod skipped;

pub(crate) use data_file::DataFile;
pub(crate) use file_set::FileSet;
pub(crate) use index::RowIndex;
pub use paths::MODEL_CONFIG_FILE;
pub use skipped::SkippedRows;
