//! One rank's part of `rowferry train`. Start at `trainer`, which runs the epochs. `steps` is the
//! loop within one, and `loader` reads its batches.

mod chart;
mod checkpointer;
mod loader;
mod options;
mod recorder;
mod report;
mod steps;
mod trainer;

pub use options::{CheckpointOptions, Observer, Options};
pub use report::Report;
pub use trainer::train;
