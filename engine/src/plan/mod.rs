//! Which route each variable takes, and why.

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
    route: Route,
    reason: String,
    /// The ranks that may use only one core.
    pinned: Vec<usize>,
    dense: Vec<(String, usize)>,
    tables: Vec<(String, usize)>,
    names: HashSet<String>,
}

/// A plan lists this many variables of each kind, and sums up the rest.
const LISTED: usize = 8;

impl Plan {
    /// A pure function of what all ranks found.
    pub(crate) fn decide(workers: &[Card], servers: usize) -> Result<Self> {
        let (route, reason) = route::choose(workers)?;
        Ok(Self {
            workers: workers.len(),
            hosts: route::count_hosts(workers),
            servers,
            route,
            reason,
            pinned: (0..workers.len()).filter(|&rank| workers[rank].is_pinned).collect(),
            dense: Vec::new(),
            tables: Vec::new(),
            names: HashSet::new(),
        })
    }

    /// What carries dense gradients. Never [`Collective::Auto`].
    pub fn collective(&self) -> Collective {
        match self.route {
            Route::SharedMemory => Collective::Shm,
            Route::Mpi | Route::TwoLevel => Collective::Mpi,
            Route::Fallback => Collective::Pserver,
        }
    }

    pub(crate) fn route(&self) -> Route {
        self.route
    }

    /// The number of parameter servers in processes of their own: 0 when each worker holds a shard.
    pub fn servers(&self) -> usize {
        self.servers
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
        self.claim(name).map(|name| self.dense.push((name, len)))
    }

    pub(crate) fn add_table(&mut self, name: &str, width: usize) -> Result<()> {
        self.claim(name).map(|name| self.tables.push((name, width)))
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn list(
    f: &mut fmt::Formatter<'_>,
    variables: &[(String, usize)],
    size: impl Fn(usize) -> String,
) -> fmt::Result {
    for (name, number) in variables.iter().take(LISTED) {
        write!(f, "\n    {name:<16} {}", size(*number))?;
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
        write!(f, "\n  dense: {route}, because {}", self.reason)?;
        list(f, &self.dense, |len| format!("{} of f32", count(len, "value")))?;
        let shards = match self.servers {
            0 => format!("{} inside the workers", count(self.workers, "shard")),
            servers => count(servers, "server"),
        };
        write!(
            f,
            "\n  rows: prefetch from and send to {shards}, because a batch touches few rows"
        )?;
        list(f, &self.tables, |width| format!("{} a row, for any id", count(width, "value")))
    }
}
