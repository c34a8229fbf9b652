//! A saved model, loaded into this process: `predict`, `eval` and `export`. Start at `model`.

mod breakdown;
mod export;
mod model;

pub use breakdown::{Breakdown, GroupScores, Slice};
pub use model::TrainedModel;
