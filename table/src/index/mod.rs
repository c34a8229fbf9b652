//! The map from id to slot for one shard of one table, looked up a batch at a time.
//!
//! [`Index`] is `direct` for a table with a small height, and else `hashed`, in `buckets`.

mod buckets;
mod direct;
mod dispatch;
mod hashed;

pub(crate) use buckets::HASHES;
pub(crate) use dispatch::Index;
