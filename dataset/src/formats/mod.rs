//! Every format gives its rows as cells of text, so the same table gives the same ids in each.
//! A format has a module here, a variant in `reader`, and is recognized in `header::detect`.
//! `container` opens a file, `text` decodes it, and `delimited` cuts it into lines.

mod cells;
pub(crate) mod container;
mod delimited;
pub(crate) mod json_lines;
pub(crate) mod libsvm;
pub(crate) mod parquet;
mod part;
mod quoted;
mod reader;
mod text;

pub(crate) use cells::{CellWriter, Cells, Record, to_string};
pub(crate) use delimited::Records;
pub(crate) use part::{Part, Stop};
pub(crate) use reader::Rows;
pub(crate) use text::Text;
