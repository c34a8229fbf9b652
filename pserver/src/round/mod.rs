//! Rounds: each worker of a job sends its part, and the last to arrive closes the round.
//!
//! `sequence` decides when, without I/O, and `barrier` holds the calls until then. A round of
//! gradients ends in `merge` and `step`, and one of dense data in `exchange`.

mod barrier;
pub(crate) mod exchange;
mod jobs;
mod merge;
mod sequence;
pub(crate) mod step;

pub(crate) use jobs::{Job, Jobs};
