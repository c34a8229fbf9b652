//! Tests that span processes. They run the real `rowferry` command.

mod checkpoints;
mod cluster;
mod conformance;
mod containers;
mod examples;
mod file_systems;
mod gpu;
mod heartbeats;
mod other_mpis;
mod paddle;
mod replicas;
mod restarts;
mod scratch;
mod serve;
mod signals;
mod snapshots;
mod supervision;
mod support;
mod surface;
mod tables;
mod threads;
mod timeline;
mod torch_variables;
mod train;
mod unfinished;
mod waiting;
