//! Stands in for Paddle's parameter server. `service` answers each call that `grpc` receives, and
//! in sync mode `phases` says when.

mod grpc;
mod phases;
mod service;
mod table_path;

pub use grpc::Server;
