//! Parquet. `file` reads the row groups, and `column` writes their values as text.

mod column;
mod file;

pub(crate) use file::{Groups, is_parquet, schema};
