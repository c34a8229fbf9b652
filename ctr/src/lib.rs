//! Internal to rowferry: click-log readers and the models behind rowferry train.

pub mod data;
pub mod metrics;
pub mod model;
pub mod saving;
pub mod train;
