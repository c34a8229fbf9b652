//! The ways into a shard: `grpc` and `neighbours` serve its calls, and `metrics` its figures.

mod grpc;
mod metrics;
mod neighbours;

pub use grpc::{Access, Server};
pub use metrics::{register_disk_usage, serve_metrics};
pub use neighbours::serve_neighbours;
