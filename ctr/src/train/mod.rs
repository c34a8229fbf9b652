//! One rank's part of `rowferry train`. Start at `trainer`, which `setup` makes.
//!
//! A run first *searches*: it takes epochs, and `search` decides from the validation rows when the
//! rates fall and when to stop. Two *last passes* then learn the rows that were kept from it. `course`
//! numbers all those steps, `steps` is the loop over them, and `loader` reads their batches.

mod chart;
mod checkpointer;
mod course;
mod evaluation;
mod loader;
mod options;
mod page;
mod rates;
mod recorder;
mod report;
mod search;
mod setup;
mod steps;
mod trainer;

pub use options::{CheckpointOptions, Observer, Options, Pass, Start};
pub use report::Report;
pub use search::Check;
pub use setup::train;
