//! Sets up the shared memory through which a process reaches the shards of its host.

use std::sync::Arc;

use rowferry_pserver::{Client, Neighbours, Shard, Threads, limits, serve_neighbours};
use rowferry_shm::{Inbox, InboxAddress, Rings};

use super::rendezvous::{Endpoints, Rendezvous};
use crate::error::{Error, Result};
use crate::plan::neighbourhoods;

const SHARE_MEMORY: &str = "share memory with the other processes of this host";

/// A process among those that it shares memory with.
pub(super) struct Neighbourhood {
    /// All groups of processes, and the number of this one's.
    groups: Vec<Vec<usize>>,
    pub host: usize,
    /// This process's place in its group.
    own: usize,
    /// By process, the number of its shard.
    shards: Vec<Option<usize>>,
    /// Both are absent if the process is alone.
    inbox: Option<Inbox>,
    pub neighbours: Option<Arc<Neighbours>>,
}

impl Neighbourhood {
    /// The processes from `first_holder` on hold the shards.
    pub(super) fn new(rendezvous: &Rendezvous<'_>, first_holder: usize) -> Result<Self> {
        let process = rendezvous.login.participant;
        let groups = neighbourhoods(&rendezvous.infos);
        let host = groups.iter().position(|group| group.contains(&process)).unwrap_or_default();
        let group = &groups[host];
        let own = group.partition_point(|&other| other < process);
        let shards: Vec<_> =
            (0..rendezvous.infos.len()).map(|other| other.checked_sub(first_holder)).collect();
        let mut inbox = None;
        let mut neighbours = None;
        if group.len() > 1 {
            let created =
                limits::reserve_descriptors(group.len()).and_then(|()| Inbox::create(group.len()));
            inbox = Some(created.map_err(Error::cannot(SHARE_MEMORY))?);
            let workers = group.partition_point(|&other| other < rendezvous.login.workers);
            let held: Vec<_> = group.iter().map(|&other| shards[other]).collect();
            neighbours = Some(Neighbours::new(own, workers, &held));
        }
        Ok(Self { groups, host, own, shards, inbox, neighbours })
    }

    pub(super) fn address(&self) -> Option<InboxAddress> {
        self.inbox.as_ref().map(Inbox::address)
    }

    /// Whether any process of the job has to call this one over the network.
    pub(super) fn has_strangers(&self) -> bool {
        self.groups.len() > 1
    }

    /// The shards of each other host.
    pub(super) fn other_hosts(&self) -> Vec<Vec<usize>> {
        let others = self.groups.iter().enumerate().filter(|&(host, _)| host != self.host);
        let held = |group: &[usize]| group.iter().filter_map(|&other| self.shards[other]).collect();
        others.map(|(_, group)| held(group)).collect()
    }

    /// Opens the neighbours' inboxes, and starts to carry calls.
    pub(super) fn serve(
        self,
        endpoints: &[Endpoints],
        shard: Option<Arc<Shard>>,
        client: Option<&Client>,
        threads: &Threads,
    ) -> Result<()> {
        let (Some(inbox), Some(neighbours)) = (self.inbox, self.neighbours) else { return Ok(()) };
        let group = self.groups[self.host].iter();
        let addresses: Vec<_> = group.filter_map(|&other| endpoints[other].inbox).collect();
        Rings::open(inbox, self.own, &addresses)
            .and_then(|rings| serve_neighbours(neighbours, rings, shard, client, threads.handle()))
            .map_err(Error::cannot(SHARE_MEMORY))
    }
}
