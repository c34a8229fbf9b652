//! Bad input. `problem` has the kinds and their messages, and `located` adds file, line and column.

mod located;
mod problem;

pub use located::DataError;
pub(crate) use problem::{Problem, list, quote};
