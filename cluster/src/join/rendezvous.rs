//! The first two allgathers, and what workers and servers alike set up after them.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rowferry_collective::Mailbox;
use rowferry_pserver::{Access, Server, Shard, Threads};
use rowferry_shm::InboxAddress;
use serde::{Deserialize, Serialize};

use super::neighbourhood::Neighbourhood;
use crate::control::{JobSize, Login, Participant};
use crate::error::{Error, Result};
use crate::host::{HostInfo, network};

/// Where the others reach a process.
#[derive(Serialize, Deserialize)]
pub(super) struct Endpoints {
    pub shard: Option<String>,
    /// If it has neighbours.
    pub inbox: Option<InboxAddress>,
    /// From rank 0, if the plan has NCCL.
    pub nccl: Option<Vec<u8>>,
}

/// A process that knows what all the others found.
pub(super) struct Rendezvous<'a> {
    pub login: &'a Login,
    pub participant: Arc<Participant>,
    pub timeout: Duration,
    /// Workers first.
    pub infos: Vec<HostInfo>,
}

/// Starts a process's I/O threads, and an executor of `budget` threads.
pub fn start_threads(budget: usize) -> Result<Threads> {
    Threads::start(budget).map_err(Error::cannot("start the threads for rows"))
}

/// A shard that ends with its job.
pub(super) fn new_shard(threads: &Threads) -> Arc<Shard> {
    Shard::of_job(threads.executor().clone())
}

impl<'a> Rendezvous<'a> {
    /// Joins the coordinator, shares `info`, and runs `set_up`. Its failure ends the job.
    pub(super) fn run<T>(
        login: &'a Login,
        info: &HostInfo,
        timeout: Duration,
        timeline: Option<&Path>,
        set_up: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let participant = Arc::new(Participant::join(login, &info.host, timeout)?);
        let mut this = Self { login, participant, timeout, infos: Vec::new() };
        let outcome = this.gather(info).and_then(|()| this.start_timeline(timeline));
        let outcome = outcome.and_then(|()| set_up(&this));
        outcome.inspect_err(|error| this.participant.fail(&error.to_string()))
    }

    fn gather(&mut self, info: &HostInfo) -> Result<()> {
        self.infos = self.participant.allgather(info)?;
        // The system may forbid opening a neighbour's mailbox even where a process can open its own.
        let refusal = self.own().mailbox.and_then(|_| {
            let domain = self.own().memory_domain();
            let near = self.infos.iter().filter(|info| info.memory_domain() == domain);
            let mut mailboxes = near.filter_map(|info| info.mailbox);
            mailboxes.find_map(|address| Mailbox::try_to_open(address).err())
        });
        let refusals = self.participant.allgather(&refusal.map(|why| why.to_string()))?;
        for (info, refusal) in self.infos.iter_mut().zip(refusals) {
            info.no_shared_memory = info.no_shared_memory.take().or(refusal);
        }
        Ok(())
    }

    fn start_timeline(&self, file: Option<&Path>) -> Result<()> {
        let Some(file) = file else { return Ok(()) };
        let name = format!("{} on {}", self.size().name(self.login.participant), self.own().host);
        // Viewers keep process 0 for the system.
        let process =
            rowferry_timeline::Process { number: self.login.participant as u32 + 1, name };
        rowferry_timeline::start(file, Some(self.infos[0].run), process)
            .map_err(|error| Error::invalid(error.to_string()))
    }

    pub(super) fn size(&self) -> JobSize {
        JobSize { workers: self.login.workers, servers: self.infos.len() - self.login.workers }
    }

    pub(super) fn own(&self) -> &HostInfo {
        &self.infos[self.login.participant]
    }

    pub(super) fn workers(&self) -> &[HostInfo] {
        &self.infos[..self.login.workers]
    }

    /// The ranks that can share memory with this one, itself included.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = usize> {
        (0..self.login.workers)
            .filter(|&rank| self.infos[rank].memory_domain() == self.own().memory_domain())
    }

    /// A shard gets a port only if some process cannot reach it through shared memory.
    pub(super) fn open_endpoints(
        &self,
        shard: Option<&Arc<Shard>>,
        neighbourhood: &Neighbourhood,
        threads: &Threads,
    ) -> Result<Endpoints> {
        let served = shard.filter(|_| neighbourhood.has_strangers());
        let shard = served.map(|shard| self.listen(shard.clone(), threads)).transpose()?;
        Ok(Endpoints { shard, inbox: neighbourhood.address(), nccl: None })
    }

    /// Serves `shard` by gRPC, and returns its address.
    fn listen(&self, shard: Arc<Shard>, threads: &Threads) -> Result<String> {
        let own = self.own();
        let shares_loopback =
            |info: &HostInfo| info.machine == own.machine && info.network == own.network;
        let interface: IpAddr = match self.infos.iter().all(shares_loopback) {
            true => Ipv4Addr::LOCALHOST.into(),
            false => network::shard_address(self.participant.own_address()?)?,
        };
        let access = Access { token: Some(self.login.token.clone()), ..Access::default() };
        let server = TcpListener::bind((interface, 0))
            .and_then(|listener| Server::start(shard, listener, access, threads.handle()));
        Ok(server.map_err(Error::cannot(format!("listen on {interface}")))?.address().to_string())
    }
}
