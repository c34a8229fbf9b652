//! A model as an ONNX graph from ids to scores, in standard operators alone.
//!
//! Start at `network`. `lookup` finds rows, `graph` collects nodes as the messages of `proto`, and
//! `file` writes them with the table, which never is in memory.

mod file;
mod graph;
mod lookup;
mod network;
mod proto;

pub(super) use file::{DATA_FILE, MODEL_FILE};
pub(super) use network::write;
