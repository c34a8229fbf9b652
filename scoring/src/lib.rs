//! Internal to rowferry: the HTTP server behind `rowferry score`. docs/serving.md is the manual.
//!
//! Start at `server`. A `connection` passes its requests to `routes`, which reads a `body` and has
//! one of the `workers` score it.

#![allow(missing_docs)]

mod body;
mod connection;
mod metrics;
mod reply;
mod routes;
mod server;
mod workers;

pub use server::{Options, Server};
