//! Saving a job's state, and loading it at any number of workers and servers.
//!
//! Rank 0 owns the folder and the dense weights' file. Each shard writes and reads its own rows.
//! Start at `save` and `load`. `folder` lists the checkpoints, `directory` makes one appear whole,
//! and `retention` removes old ones. `stash` keeps a state without a folder.

mod builder;
mod dense_file;
mod directory;
mod files;
mod first_rank;
mod folder;
mod handle;
pub mod inspect;
mod load;
mod manifest;
mod options;
mod retention;
mod save;
mod stash;

pub use builder::CheckpointsBuilder;
pub use handle::{Checkpoints, Saved};
pub use options::{LoadOptions, TableInCheckpoint};
pub use stash::Stash;
