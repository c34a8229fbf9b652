//! The steps that a table has taken, as they act on a row that has no gradient.
//!
//! Under momentum, Adam or weight decay, such a row still moves. Its record stays as it is, with a
//! stamp that says how many steps of the history it has had. `log` gives the rest in constant time.
//! `idle_step` is one step, and `tail` sums up Adam's movement.

mod idle_step;
mod log;
mod tail;

pub(crate) use idle_step::IdleStep;
pub(crate) use log::{History, MOST_STEPS};
