//! Update rules, for dense weights and for a table's rows.

mod dense;
mod rows;

pub use dense::{Adam, adagrad, adam, sgd};
pub use rows::{RowRule, update_rows};
