//! Parquet. `file` reads the row groups, `column` their values, and `value` writes those as text.

mod column;
mod file;
mod value;

pub(crate) use file::Groups;
