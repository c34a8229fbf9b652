//! A shard: its tables, and the jobs that use them.
//!
//! `service` answers each call. A worker calls the shard in its own process through the same
//! methods as gRPC does.

mod bundle;
mod metrics;
mod service;
mod snapshot;
mod stash;
mod state;
mod storage;

pub use service::Call;
pub(crate) use service::{SERVICE, answer_body, answer_neighbour};
pub use snapshot::Snapshots;
pub(crate) use stash::Stash;
pub use state::Shard;
pub use storage::Storage;
