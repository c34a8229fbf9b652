//! The plan itself: a job's routes and variables, and the sentences that explain them.

use std::collections::HashSet;
use std::fmt;

use rowferry_pserver::proto;

use super::route::Route;
use super::{gpus, neighbourhoods, route};
use crate::collective::Collective;
use crate::error::{Error, Result};
use crate::host::HostInfo;

/// A plan lists this many variables of each kind, and sums up the rest.
const LISTED: usize = 8;

/// The routes of a job. All ranks derive the same plan, and it never changes. Print it to see it.
#[derive(Clone, Debug)]
pub struct Plan {
    workers: usize,
    hosts: usize,
    servers: usize,
    is_connected: bool,
    has_replicas: bool,
    pub(crate) route: Route,
    reason: String,
    /// The processes, in groups that share memory.
    neighbourhoods: Vec<Vec<usize>>,
    /// Rank 0's.
    cores: usize,
    /// By rank.
    pub(crate) gpus: Vec<Option<usize>>,
    pub(crate) uses_nccl: bool,
    /// Why or why not, if any rank has looked for a GPU.
    gpu_reason: Option<String>,
    is_nccl_for_all: bool,
    /// The ranks that may use only one core.
    pinned: Vec<usize>,
    variables: Variables,
}

/// What a job has declared so far, each with its name and its size.
#[derive(Clone, Debug, Default)]
struct Variables {
    dense: Vec<(String, String)>,
    /// Dense weights that a framework holds.
    foreign: Vec<(String, String)>,
    tables: Vec<(String, String)>,
    /// What has become of each of a framework's embeddings, and why.
    choices: Vec<(String, String)>,
    names: HashSet<String>,
}

impl Plan {
    /// `infos` has those of the workers, and then those of the job's own `servers`.
    pub(crate) fn decide(infos: &[HostInfo], servers: usize) -> Result<Self> {
        let workers = &infos[..infos.len() - servers];
        let running = &workers[0].servers;
        if let Some(other) = workers.iter().position(|info| info.servers != *running) {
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
        check_replicas(workers, servers)?;
        let (route, reason) = route::choose(workers)?;
        let (uses_nccl, gpu_reason) = gpus::choose(workers)?;
        Ok(Self {
            gpus: gpus::assign(workers),
            uses_nccl,
            gpu_reason: workers.iter().any(|info| info.gpus.was_probed).then_some(gpu_reason),
            is_nccl_for_all: workers[0].requested == Collective::Nccl,
            workers: workers.len(),
            hosts: route::count_hosts(workers),
            servers: servers.max(running.len()),
            is_connected: !running.is_empty() && !workers[0].has_own_servers,
            has_replicas: workers[0].has_replicas,
            route,
            reason,
            neighbourhoods: neighbourhoods(infos),
            cores: workers[0].cores,
            pinned: (0..workers.len()).filter(|&rank| workers[rank].is_pinned).collect(),
            variables: Variables::default(),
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

    /// The number of parameter servers in processes of their own: 0 when each worker holds a shard.
    pub fn servers(&self) -> usize {
        self.servers
    }

    /// On how many servers each shard is.
    pub fn replicas(&self) -> usize {
        1 + usize::from(self.has_replicas)
    }

    /// Whether the servers were running before the job, so that their rows outlive it.
    pub fn is_connected(&self) -> bool {
        self.is_connected
    }
}

fn check_replicas(workers: &[HostInfo], own_servers: usize) -> Result<()> {
    let HostInfo { has_replicas, servers, .. } = &workers[0];
    if let Some(other) = workers.iter().position(|info| info.has_replicas != *has_replicas) {
        let why =
            format!("rank 0 and rank {other} ask for different replicas; give all ranks the same");
        return Err(Error::invalid(why));
    }
    let distinct = servers.iter().collect::<HashSet<_>>().len();
    if *has_replicas && (own_servers > 0 || distinct < servers.len().max(2)) {
        return Err(Error::invalid(
            "two replicas need at least two different servers; start the job with `rowferry run \
             --replicas 2`, or start them with `rowferry serve` and connect to them",
        ));
    }
    Ok(())
}

/// For rowferry's own crates.
#[doc(hidden)]
impl Plan {
    /// Whether all ranks map each other's memory, so that a collective needs nothing but their cores.
    pub fn shares_memory(&self) -> bool {
        self.route == Route::SharedMemory && !self.is_nccl_for_all
    }

    /// Whether the ranks hold the shards too, so that a round can be a collective.
    pub fn allows_lockstep(&self) -> bool {
        self.shares_memory() && self.servers == 0
    }

    /// Whether the job is one rank on one core, which gains nothing by handing work to a thread.
    pub fn is_alone_on_its_core(&self) -> bool {
        self.workers == 1 && self.cores == 1 && self.allows_lockstep()
    }

    pub fn dense_count(&self) -> usize {
        self.variables.dense.len()
    }

    fn claim(&mut self, name: &str) -> Result<String> {
        if name.is_empty() || !self.variables.names.insert(name.to_owned()) {
            return Err(Error::invalid(format!(
                "the name {name:?} is empty or taken; give each variable its own"
            )));
        }
        Ok(name.escape_debug().to_string())
    }

    pub fn add_dense(&mut self, name: &str, len: usize) -> Result<()> {
        let name = self.claim(name)?;
        self.variables.dense.push((name, format!("{} of f32", count(len, "value"))));
        Ok(())
    }

    pub fn add_choice(&mut self, name: &str, choice: &str) {
        self.variables.choices.push((name.escape_debug().to_string(), choice.to_owned()));
    }

    pub fn add_foreign(&mut self, name: &str, description: &str) {
        self.variables.foreign.push((name.escape_debug().to_string(), description.to_owned()));
    }

    /// Frees a table's name.
    pub fn remove_table(&mut self, name: &str) {
        self.variables.names.remove(name);
        let listed = name.escape_debug().to_string();
        self.variables.tables.retain(|(other, _)| *other != listed);
    }

    pub fn add_table(&mut self, table: &proto::Table) -> Result<()> {
        let name = self.claim(&table.name)?;
        let ids = table.height.map_or("any id".to_owned(), |height| format!("ids below {height}"));
        let width = count(table.width as usize, "value");
        let mut about = format!("{width} a row, for {ids}");
        if let (Some(bytes), proto::WhenFull::Spill) = (table.max_bytes, table.when_full()) {
            about += &format!(", spilling beyond {}", bytesize::ByteSize(bytes));
        }
        self.variables.tables.push((name, about));
        Ok(())
    }
}

impl Plan {
    fn way_to_shards(&self) -> &'static str {
        let has_neighbours = self.neighbourhoods.iter().any(|group| group.len() > 1);
        match (self.is_connected, has_neighbours, self.neighbourhoods.len()) {
            _ if self.has_replicas => " with two copies of each shard, over gRPC",
            (false, false, 1) => "",
            (false, true, 1) => ", over shared memory",
            (false, true, _) => ", over shared memory within a host and gRPC between hosts",
            (true, true, _) => ", over gRPC in calls that a host's workers share",
            (_, false, _) => ", over gRPC",
        }
    }
}

fn list(variables: &[(String, String)], most: usize) -> String {
    let lines = variables.iter().map(|(name, size)| format!("\n    {name:<16} {size}"));
    let listed: String = lines.take(most).collect();
    match variables.len().saturating_sub(most) {
        0 => listed,
        more => format!("{listed}\n    and {more} more"),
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
        let shards = match self.servers {
            0 => format!("{} inside the workers", count(self.workers, "shard")),
            servers if self.is_connected => count(servers, "running server"),
            servers => count(servers, "server"),
        };
        let way = self.way_to_shards();
        let dense = list(&self.variables.dense, LISTED) + &list(&self.variables.foreign, LISTED);
        let tables = list(&self.variables.tables, LISTED);
        write!(
            f,
            "{dense}\n  rows: prefetch from and send to {shards}{way}, because a batch touches few rows{tables}"
        )?;
        match list(&self.variables.choices, usize::MAX) {
            choices if choices.is_empty() => Ok(()),
            choices => write!(f, "\n  embeddings:{choices}"),
        }
    }
}

/// Such as `1 host` or `2 hosts`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
