//! Internal to rowferry: the models behind `rowferry train`.
//!
//! `model` computes, `network` gives it weights in a job, and `train` runs it as one rank. `folder`
//! has the files that a run writes, `trained` loads them to score, and `export` converts them.

#![allow(missing_docs)]

mod error;
pub mod export;
mod folder;
pub mod memory;
pub mod metrics;
pub mod model;
mod network;
mod reading;
mod settings;
pub mod train;
pub mod trained;

pub use error::Error;
pub use folder::ModelFolder;
pub use folder::config::ModelConfig;
pub use folder::history::Epoch;
pub use network::TABLE;
pub use reading::{FieldReport, open_dataset};
pub use settings::{Choices, Settings};
