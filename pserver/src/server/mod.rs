//! A shard on a socket: `grpc` serves its calls, and `metrics` its figures.

mod grpc;
mod metrics;

pub use grpc::{Access, Server};
pub use metrics::serve_metrics;
