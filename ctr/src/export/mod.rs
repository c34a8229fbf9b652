//! Checkpoints in formats that other tools read. docs/models.md describes the files.
//!
//! Start at `folders`, which says what each kind of folder becomes. Rows are streamed, so memory does
//! not grow with a table.

mod files;
mod folders;
mod onnx;
mod output;

pub use folders::{Format, export};
