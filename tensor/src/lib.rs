//! The values that rowferry moves: dense tensors, nested sequences and sparse rows.
//!
//! Each is checked once, by its constructor, and trusted from then on. Start reading at
//! [`Tensor`]; [`LoDTensor`] and [`SelectedRows`] wrap one, and a [`Variable`] is any of the three.
//!
//! This crate is internal and makes no compatibility promise. Use what `rowferry` re-exports.

mod dense;
mod dtype;
mod element;
mod error;
mod lod;
mod reduce_op;
mod selected_rows;
mod variable;

pub use dense::{Place, Tensor, element_count};
pub use dtype::DType;
pub use element::{Element, Number};
pub use error::TensorError;
pub use half::{bf16, f16};
pub use lod::{LoDTensor, check_lod};
pub use reduce_op::ReduceOp;
pub use selected_rows::SelectedRows;
pub use variable::Variable;
