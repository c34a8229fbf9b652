//! Update rules, for dense weights and for a table's rows.

mod adjustment;
mod catch_up;
mod dense;
mod rows;

pub use adjustment::Adjustment;
pub use catch_up::{Drift, Gap, Pair, catch_up_rows, read_caught_up};
pub use dense::{Adam, adagrad, adam, dense_step, power, sgd};
pub use rows::{AdamStep, MomentumStep, RowRule, update_rows};
