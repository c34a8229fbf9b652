//! Saving a job's state, and loading it at any number of workers and servers.
//!
//! Rank 0 owns the folder and the dense weights' file. Each shard writes and reads its own rows.
//! Start at `save` and `load`. `folder` lists the checkpoints, `directory` makes one appear whole,
//! and `retention` removes old ones. `stash` keeps a state without a folder. `reading` and
//! `saved_table` read a checkpoint with no job.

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
mod reading;
mod rescue;
mod retention;
mod save;
mod saved_table;
mod stash;

pub use builder::CheckpointsBuilder;
pub use handle::{Checkpoints, Saved};
pub use options::{LoadOptions, TableInCheckpoint};
pub use reading::Checkpoint;
pub use saved_table::{FrozenTable, Increments, SavedTable, SpillCap};
pub use stash::Stash;
