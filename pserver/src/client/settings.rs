//! Who a client is, and whom it calls.

use std::sync::Arc;
use std::time::Duration;

use crate::proto::Caller;
use crate::replica::Arbiter;
use crate::shard::Shard;
use crate::transport::Neighbours;

pub enum Address {
    /// In this process.
    Local(Arc<Shard>),
    /// At `host:port`, unless one of the client's neighbours holds it.
    Remote(String),
}

/// How a job keeps each shard on two of its servers.
#[derive(Clone)]
pub struct Replication {
    pub arbiter: Arc<Arbiter>,
    /// A server that answers no ping for this long is lost.
    pub patience: Duration,
}

#[derive(Clone)]
pub struct Settings {
    /// The job. A client without one only reads.
    pub caller: Option<Caller>,
    /// This client's rank.
    pub worker: usize,
    /// How many workers a round needs.
    pub workers: usize,
    /// Shown with every call.
    pub token: String,
    /// If set, calls use TLS, and servers must have a certificate from this authority, given in PEM.
    pub authority: Option<Vec<u8>>,
    /// The longest wait for the other workers.
    pub timeout: Duration,
    /// What the servers' messages call the job.
    pub name: String,
    /// How long the job may be silent before it loses its tables. If not set, its timeout.
    pub lease: Option<Duration>,
    /// The processes that this worker shares memory with.
    pub neighbours: Option<Arc<Neighbours>>,
    /// The shards of each other host, any of which passes calls on to the rest.
    pub hosts: Vec<Vec<usize>>,
    /// The number of this worker's host. Hosts send their calls through different shards by it.
    pub host: usize,
    /// If set, all shards are remote, and calls go straight to them.
    pub replication: Option<Replication>,
}

impl Settings {
    /// Without TLS. `job` is the job, this client's rank and the number of workers; a client that
    /// only reads has none.
    pub fn new(job: Option<(Caller, usize, usize)>, token: &str, timeout: Duration) -> Self {
        let (_, worker, workers) = job.unwrap_or_default();
        Self {
            caller: job.map(|job| job.0),
            worker,
            workers,
            token: token.to_owned(),
            authority: None,
            timeout,
            name: String::new(),
            lease: None,
            neighbours: None,
            hosts: Vec::new(),
            host: 0,
            replication: None,
        }
    }
}
