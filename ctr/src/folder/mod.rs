//! The files that a model's folder has beside its checkpoints, and whether its run completed.

pub(crate) mod atomic;
pub(crate) mod completion;
pub(crate) mod config;
pub(crate) mod history;
mod model_folder;

pub use model_folder::ModelFolder;
pub(crate) use model_folder::no_checkpoint;
