//! Tests that span processes. They run the real `rowferry` command.

mod checkpoints;
mod cluster;
mod conformance;
mod examples;
mod gpu;
mod heartbeats;
mod paddle;
mod restarts;
mod serve;
mod supervision;
mod support;
mod surface;
mod timeline;
mod train;
