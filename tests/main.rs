//! Tests that span processes. They run the real `rowferry` command.

mod cluster;
mod conformance;
mod examples;
mod serve;
mod supervision;
mod support;
mod train;
