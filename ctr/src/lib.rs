//! Internal to rowferry: click-log readers and the models behind `rowferry train`.
//!
//! `data` reads, `model` computes, and `train` runs both as a rank of a job. A model's folder has
//! its `card` beside its checkpoints, and `trained` loads it to score or export.

pub mod card;
pub mod data;
mod error;
mod finished;
pub mod memory;
pub mod metrics;
pub mod model;
mod network;
mod replace;
pub mod train;
pub mod trained;

pub use error::Error;
pub use network::{ModelFolder, TABLE};
