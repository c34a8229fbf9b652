//! The parsed rows, on a host's own disk. `file` has no name, and `table` is all workers' files as one.

mod file;
mod table;

pub(crate) use file::{Address, ScratchFile};
pub(crate) use table::{Extent, RowFiles, ScratchTable};
