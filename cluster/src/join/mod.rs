//! From separate processes to one job.
//!
//! A process finds its coordinator (`credentials`), and takes part in three allgathers
//! (`rendezvous`). The first shares what every process found, and the second whether it can open
//! its neighbours' memory. From these, all derive the same plan. The third shares the addresses of
//! what the plan made them set up. `worker` and `server` are the two kinds of process.

mod credentials;
mod fallback;
mod local_socket;
mod neighbourhood;
mod rendezvous;
mod server;
mod worker;

pub use credentials::Credentials;
pub use rendezvous::start_threads;
pub use server::serve_shard;
pub use worker::{Worker, join};
