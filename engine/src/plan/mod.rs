//! Which route each variable takes, and why.

mod gpus;
mod route;

use std::collections::HashSet;
use std::fmt;

pub use route::Collective;
pub(crate) use route::Route;

use crate::bootstrap::Card;
use crate::{Error, Result};

/// The routes of a job. All ranks derive the same plan, and it never changes. Print it to see it.
#[derive(Clone, Debug)]
pub struct Plan {
    workers: usize,
    hosts: usize,
    servers: usize,
    /// Whether the servers were running before the job, and outlive it.
    is_connected: bool,
    route: Route,
    reason: String,
    /// By rank.
    gpus: Vec<Option<usize>>,
    uses_nccl: bool,
    /// Why or why not, if any rank has looked for a GPU.
    gpu_reason: Option<String>,
    is_nccl_for_all: bool,
    /// The ranks that may use only one core.
    pinned: Vec<usize>,
    /// Names and sizes.
    dense: Vec<(String, String)>,
    /// Dense weights that a framework holds.
    foreign: Vec<(String, String)>,
    tables: Vec<(String, String)>,
    names: HashSet<String>,
}

/// A plan lists this many variables of each kind, and sums up the rest.
const LISTED: usize = 8;

impl Plan {
    /// A pure function of what all ranks found.
    pub(crate) fn decide(workers: &[Card], servers: usize) -> Result<Self> {
        let running = &workers[0].servers;
        if let Some(other) = workers.iter().position(|card| card.servers != *running) {
            let theirs = &workers[other].servers;
            return Err(Error::invalid(format!(
                "rank 0 connects to the servers {running:?}, but rank {other} to {theirs:?}; give all ranks the same list"
            )));
        }
        if servers > 0 && !running.is_empty() {
            return Err(Error::invalid(
                "the job both starts servers and connects to running ones; drop --servers",
            ));
        }
        let (route, reason) = route::choose(workers)?;
        let (uses_nccl, gpu_reason) = gpus::choose(workers)?;
        Ok(Self {
            gpus: gpus::assign(workers),
            uses_nccl,
            gpu_reason: workers.iter().any(|card| card.gpus.were_sought).then_some(gpu_reason),
            is_nccl_for_all: workers[0].wanted == Collective::Nccl,
            workers: workers.len(),
            hosts: route::count_hosts(workers),
            servers: servers.max(running.len()),
            is_connected: !running.is_empty(),
            route,
            reason,
            pinned: (0..workers.len()).filter(|&rank| workers[rank].is_pinned).collect(),
            dense: Vec::new(),
            foreign: Vec::new(),
            tables: Vec::new(),
            names: HashSet::new(),
        })
    }

    /// What carries dense gradients, or at least those on GPUs. Never [`Collective::Auto`].
    pub fn collective(&self) -> Collective {
        match self.route {
            _ if self.uses_nccl => Collective::Nccl,
            Route::SharedMemory => Collective::Shm,
            Route::Mpi | Route::TwoLevel => Collective::Mpi,
            Route::Fallback => Collective::Pserver,
        }
    }

    pub(crate) fn uses_nccl(&self) -> bool {
        self.uses_nccl
    }

    pub(crate) fn gpu_of(&self, rank: usize) -> Option<usize> {
        self.gpus[rank]
    }

    pub(crate) fn route(&self) -> Route {
        self.route
    }

    /// The number of parameter servers in processes of their own: 0 when each worker holds a shard.
    pub fn servers(&self) -> usize {
        self.servers
    }

    /// Whether the servers were running before the job, so that their rows outlive it.
    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    pub(crate) fn dense_count(&self) -> usize {
        self.dense.len()
    }

    pub(crate) fn has_tables(&self) -> bool {
        !self.tables.is_empty()
    }

    fn claim(&mut self, name: &str) -> Result<String> {
        if name.is_empty() || !self.names.insert(name.to_owned()) {
            return Err(Error::invalid(format!(
                "the name {name:?} is empty or taken; give each variable its own"
            )));
        }
        Ok(name.escape_debug().to_string())
    }

    pub(crate) fn add_dense(&mut self, name: &str, len: usize) -> Result<()> {
        self.claim(name)
            .map(|name| self.dense.push((name, format!("{} of f32", count(len, "value")))))
    }

    pub(crate) fn add_foreign(&mut self, name: &str, description: &str) {
        self.foreign.push((name.escape_debug().to_string(), description.to_owned()));
    }

    pub(crate) fn add_table(
        &mut self,
        name: &str,
        width: usize,
        height: Option<u64>,
    ) -> Result<()> {
        let ids = height.map_or("any id".to_owned(), |height| format!("ids below {height}"));
        let size = format!("{} a row, for {ids}", count(width, "value"));
        self.claim(name).map(|name| self.tables.push((name, size)))
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn list(f: &mut fmt::Formatter<'_>, variables: &[(String, String)]) -> fmt::Result {
    for (name, size) in variables.iter().take(LISTED) {
        write!(f, "\n    {name:<16} {size}")?;
    }
    match variables.len().saturating_sub(LISTED) {
        0 => Ok(()),
        more => write!(f, "\n    and {more} more"),
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plan for {} on {}", count(self.workers, "worker"), count(self.hosts, "host"))?;
        if let Some(first) = self.pinned.first() {
            write!(
                f,
                "\n  warning: rank {first} is pinned to one core ({} of {} are), which its compute and I/O \
                 threads must share; pass `--bind-to none` to mpirun, or `--cpus-per-task` to srun",
                self.pinned.len(),
                self.workers
            )?;
        }
        let route = match self.route {
            Route::SharedMemory => "allreduce over shared memory",
            Route::Mpi => "allreduce over MPI",
            Route::TwoLevel => "allreduce over shared memory within a host and MPI between hosts",
            Route::Fallback => "summed in slices on the parameter servers",
        };
        if !self.is_nccl_for_all {
            write!(f, "\n  dense: {route}, because {}", self.reason)?;
        }
        if let Some(why) = &self.gpu_reason {
            let route = match self.uses_nccl {
                true if self.is_nccl_for_all => "dense: allreduce over NCCL",
                true => "dense, on GPUs: allreduce over NCCL",
                false if self.gpus.iter().any(Option::is_some) => {
                    "dense, on GPUs: the same, through pinned memory"
                }
                false => "no NCCL",
            };
            write!(f, "\n  {route}, because {why}")?;
        }
        list(f, &self.dense)?;
        list(f, &self.foreign)?;
        let shards = match self.servers {
            0 => format!("{} inside the workers", count(self.workers, "shard")),
            servers if self.is_connected => count(servers, "running server"),
            servers => count(servers, "server"),
        };
        write!(
            f,
            "\n  rows: prefetch from and send to {shards}, because a batch touches few rows"
        )?;
        list(f, &self.tables)
    }
}
