//! A saved model's weights in this process, with no job. Start at `model`. `files` scores files with
//! it, and `follower` keeps it up with a folder that is still being written.

mod breakdown;
mod files;
mod follower;
mod model;

pub use breakdown::{Breakdown, GroupScores, Slice};
pub use follower::{Follower, Notice};
pub(crate) use model::dense_weights;
pub use model::{Scorer, TrainedModel, to_score};
