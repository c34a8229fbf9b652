//! Tests that span processes. They run the real `rowferry` command.

mod conformance;
mod examples;
mod supervision;
mod support;
mod train;
