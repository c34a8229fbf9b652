//! What each process finds on its machine and tells the others.

use std::fs;
use std::num::NonZero;
use std::os::unix::fs::MetadataExt;

use rowferry_collective::{CollectiveError, Mailbox};
use rowferry_shm::SegmentAddress;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::gpus::Gpus;
use crate::collective::Collective;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HostInfo {
    pub host: String,
    /// Equal for processes on one host, which share its cores and GPUs.
    pub machine: String,
    /// The user and the namespaces. On a machine, only processes alike in this map each other's memory.
    pub container: String,
    /// The network namespace. On a machine, only processes alike in this share a loopback.
    pub network: u64,
    pub mailbox: Option<SegmentAddress>,
    /// The affinity mask.
    pub cpus: Vec<usize>,
    /// How many of them the cgroup lets this process use at once.
    pub cores: usize,
    /// Whether the mask is one core of a machine that has more.
    pub is_pinned: bool,
    pub requested: Collective,
    /// The running servers that this process was told to use.
    pub servers: Vec<String>,
    /// Whether the launcher has started those for this job.
    pub has_own_servers: bool,
    pub has_replicas: bool,
    /// Why this process cannot use shared memory, if it cannot.
    pub no_shared_memory: Option<String>,
    /// Why this process cannot use MPI, if it cannot.
    pub no_mpi: Option<String>,
    pub gpus: Gpus,
    /// The job's id, on rank 0 only: random, or from the launcher.
    pub run: u64,
    pub restarts: u64,
}

impl HostInfo {
    pub(crate) fn probe(requested: Collective) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        // Host names repeat across clones. On one boot, containers with names of their own are
        // hosts of their own, as Kubernetes' pods are.
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace =
            |kind| fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |it| it.ino());
        let user = rustix::process::geteuid().as_raw();
        let mask = sched_getaffinity(None).unwrap_or_default();
        let machine = format!("{host} {}", boot.trim());
        Self {
            machine: format!("{:016x}", xxh3_64(machine.as_bytes())),
            container: format!("{user} {} {}", namespace("pid"), namespace("user")),
            network: namespace("net"),
            host,
            is_pinned: is_pinned(),
            cpus: (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect(),
            cores: std::thread::available_parallelism().map_or(1, NonZero::get),
            requested,
            ..Self::default()
        }
    }

    /// The others find out by `mailbox` whether they can map this process's memory.
    pub(crate) fn with_mailbox(self, mailbox: &Result<Mailbox, CollectiveError>) -> Self {
        Self {
            no_shared_memory: mailbox.as_ref().err().map(ToString::to_string),
            mailbox: mailbox.as_ref().ok().map(Mailbox::address),
            ..self
        }
    }

    /// Equal for processes that may be able to map each other's memory.
    pub(crate) fn memory_domain(&self) -> (&str, &str) {
        (&self.machine, &self.container)
    }

    /// How many of `infos`, this one included, compete for this process's cores.
    pub(crate) fn competitors(&self, infos: &[Self]) -> usize {
        let overlaps = |other: &&Self| {
            other.machine == self.machine && other.cpus.iter().any(|cpu| self.cpus.contains(cpu))
        };
        infos.iter().filter(overlaps).count().max(1)
    }

    /// This process's even share of its cores.
    pub(crate) fn thread_budget(&self, infos: &[Self]) -> usize {
        (self.cores / self.competitors(infos)).max(1)
    }
}

/// A core may be several hardware threads, which count as CPUs.
fn is_pinned() -> bool {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
    let status = read("/proc/thread-self/status");
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let allowed = allowed.unwrap_or_default().trim();
    let first = allowed.split([',', '-']).next().unwrap_or_default();
    let core = read(&format!("/sys/devices/system/cpu/cpu{first}/topology/thread_siblings_list"));
    (allowed == first || allowed == core) && allowed != read("/sys/devices/system/cpu/online")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn info(machine: &str, cpus: std::ops::Range<usize>) -> HostInfo {
        HostInfo {
            machine: machine.into(),
            cores: cpus.len(),
            cpus: cpus.collect(),
            ..HostInfo::default()
        }
    }

    #[test]
    fn cores_are_divided_only_among_the_ranks_that_share_them() {
        let infos = [info("a", 0..8), info("a", 0..8), info("a", 8..16), info("b", 0..8)];
        assert_eq!(infos.each_ref().map(|info| info.thread_budget(&infos)), [4, 4, 8, 8]);
    }

    #[test]
    fn an_oversubscribed_rank_still_gets_a_thread() {
        let infos = vec![info("a", 0..2); 5];
        assert_eq!((infos[0].competitors(&infos), infos[0].thread_budget(&infos)), (5, 1));
    }
}
