//! Embedding tables and the gRPC service around them. Internal to rowferry: no compatibility
//! promise, except for the protocol in `proto/rowferry.proto`.
//!
//! A [`Shard`] holds its part of every table and runs the rounds that update them. [`Server`] puts
//! a shard on a socket. A worker's [`Client`] splits its work over all shards, in the background.

mod client;
mod folder_lock;
mod history;
mod host_memory;
pub mod limits;
mod metrics;
pub mod paddle;
mod placement;
mod precision;
mod rounds;
mod rule;
mod server;
mod shard;
mod table;
mod threads;
mod unary;

pub use client::{
    Address, Client, ClientError, Contribution, Cursor, ExchangeChannel, Fetched, Gradient, Listed,
    Lookup, Page, PendingCall, Selection, Settings, Summary,
};
pub use folder_lock::FolderLock;
pub use host_memory::usable_memory;
pub use metrics::serve_metrics;
pub use placement::{PARTITIONS, shard_of};
pub use rule::check_optimizer;
pub use server::{Access, Server};
pub use shard::{
    Call, Shard, Snapshots, Storage, is_damage, out_of_range, sync_folder, verify_files,
};
pub use table::MemoryCap;
pub use threads::Threads;

/// The messages of `proto/rowferry.proto`.
#[allow(missing_docs, clippy::all)]
pub mod proto {
    tonic::include_proto!("rowferry.v1");

    pub(crate) const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
