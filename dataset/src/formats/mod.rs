//! Every format gives its rows as cells of text, so the same table gives the same ids in each.
//! A format has a module here, a variant in `reader`, and is recognized in `header::detect`.

mod cells;
mod delimited;
pub(crate) mod libsvm;
pub(crate) mod parquet;
mod reader;

pub(crate) use cells::{Cells, Record, to_string};
pub(crate) use delimited::Records;
pub(crate) use reader::{Format, Rows};
