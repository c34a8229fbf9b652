//! The parameter server and its client. Internal to rowferry: no compatibility promise, except for
//! the protocol in `proto/rowferry.proto`.
//!
//! A [`Shard`] holds its part of every table in a `catalog`, and runs each `round` that updates them.
//! [`Server`] puts a shard on a socket. A worker's [`Client`] splits its work over all shards, in
//! the background. `replica` keeps a shard on two servers.

#![allow(missing_docs)]

mod catalog;
mod client;
mod host;
pub mod limits;
mod protocol;
mod replica;
mod round;
mod server;
mod shard;
pub mod transport;

pub use catalog::out_of_range;
pub use client::{
    Address, BagGradient, Client, Contribution, Copies, Cursor, ExchangeChannel, Fetched, Gradient,
    HeldNorms, Listed, LockstepRound, Lookup, Page, PendingCall, Replication, Selection, Settings,
    Summary, Turn, run_scoped,
};
pub use host::{FolderLock, Threads, is_damage, sync_folder, usable_memory};
pub use protocol::{MemoryCap, check_optimizer};
pub use replica::{Arbiter, Event, Place, ReplicaMap};
pub use rowferry_table::{DiskUsage, check_spill_dir};
pub use rowferry_table::{Match, Norms, Optimizer, shard_of};
pub use server::{Access, Server, register_disk_usage, serve_metrics, serve_neighbours};
pub use shard::{Call, Shard, Snapshots, Storage};
pub use transport::{ClientError, Neighbours};

/// The messages of `proto/rowferry.proto`.
#[allow(clippy::all)]
pub mod proto {
    tonic::include_proto!("rowferry.v1");

    pub(crate) const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
