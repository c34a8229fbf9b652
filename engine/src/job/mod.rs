//! One rank of a job: joining it, its collectives, and its end.
//!
//! [`Job`] is in `handle`. It shares its `state` with every table, step and checkpoint folder.

mod builder;
mod group;
mod handle;
mod state;

pub use builder::{JobBuilder, join};
pub use group::{Group, Pending};
pub use handle::Job;
pub(crate) use state::JobState;
