//! The workers that read the data together, and what they tell each other.

use std::cell::Cell;
use std::fs;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::batching::Worker;
use crate::error::{DataError, Problem};
use crate::scratch::{Address, RowFiles};

/// A busy worker answers this often, so that no other's wait for it runs into the job's timeout.
pub(super) const TICK: Duration = Duration::from_millis(400);

/// All workers of a job.
pub trait Peers {
    fn worker(&self) -> Worker;

    /// Every worker's bytes, in rank order, or why the job has ended.
    fn allgather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, String>;
}

/// A process that reads by itself.
pub struct Alone;

impl Peers for Alone {
    fn worker(&self) -> Worker {
        Worker::ALONE
    }

    fn allgather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        Ok(vec![bytes.to_vec()])
    }
}

#[derive(Clone, Copy)]
enum State {
    Waiting,
    Busy,
    /// It waits, and what the others do is in vain.
    Failed,
}

pub(crate) struct Readers<'a> {
    peers: &'a dyn Peers,
    /// The ranks that can open each other's scratch files. Each such host reads all the data.
    pub(super) hosts: Vec<Vec<usize>>,
    own_host: usize,
    last_heard: Cell<Instant>,
}

impl<'a> Readers<'a> {
    pub(crate) fn alone() -> Readers<'static> {
        Readers::new(&Alone)
    }

    fn new(peers: &'a dyn Peers) -> Self {
        let hosts = vec![vec![peers.worker().rank]];
        Readers { peers, hosts, own_host: 0, last_heard: Cell::new(Instant::now()) }
    }

    /// Also returns the files of this host's workers, in rank order.
    pub(super) fn join(
        peers: &'a dyn Peers,
        own: &RowFiles,
    ) -> Result<(Self, Vec<RowFiles>), DataError> {
        let mut readers = Readers::new(peers);
        let name = host_name();
        let addresses = [own.records.address()?, own.members.address()?];
        let all: Vec<(String, [Address; 2])> = readers.gather(&(name.clone(), addresses))?;
        let open = |[records, members]: [Address; 2]| {
            let records = own.records.open_beside(records)?;
            Ok(RowFiles { records, members: own.members.open_beside(members)? })
        };
        let neighbours = all.iter().filter(|(host, _)| *host == name);
        let files: Result<Vec<_>, DataError> = neighbours.map(|&(_, it)| open(it)).collect();
        let has_opened: Vec<bool> = readers.gather(&files.is_ok())?;

        // Where a sandbox hides the workers from each other, each is a host of its own.
        readers.hosts.clear();
        for rank in 0..all.len() {
            let neighbours: Vec<usize> =
                (0..all.len()).filter(|&it| all[it].0 == all[rank].0).collect();
            let host =
                if neighbours.iter().all(|&it| has_opened[it]) { neighbours } else { vec![rank] };
            if host[0] == rank {
                readers.hosts.push(host);
            }
        }
        let rank = readers.rank();
        readers.own_host = readers.hosts.iter().position(|host| host.contains(&rank)).unwrap_or(0);
        let files = if readers.host().len() > 1 { files? } else { vec![open(addresses)?] };
        Ok((readers, files))
    }

    pub(super) fn rank(&self) -> usize {
        self.peers.worker().rank
    }

    pub(super) fn host(&self) -> &[usize] {
        &self.hosts[self.own_host]
    }

    /// This worker's place on its host.
    pub(super) fn place(&self) -> usize {
        self.host().partition_point(|&rank| rank < self.rank())
    }

    pub(super) fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, DataError> {
        let all = self.peers.allgather(bytes).map_err(Problem::Elsewhere)?;
        self.last_heard.set(Instant::now());
        Ok(all)
    }

    /// To be called often in long work. It fails once the host's first worker has.
    pub(super) fn tick(&self) -> Result<(), DataError> {
        if self.last_heard.get().elapsed() >= TICK
            && self.exchange(&[State::Busy as u8])?[self.host()[0]] == [State::Failed as u8]
        {
            return Err(Problem::Elsewhere("an earlier row is bad".to_owned()).into());
        }
        Ok(())
    }

    /// Returns when no worker is busy.
    pub(super) fn wait(&self, has_failed: bool) -> Result<(), DataError> {
        let state = if has_failed { State::Failed } else { State::Waiting };
        while self.exchange(&[state as u8])?.iter().any(|state| *state == [State::Busy as u8]) {}
        Ok(())
    }

    /// Every worker's value.
    pub(super) fn gather<T: Serialize + DeserializeOwned>(
        &self,
        own: &T,
    ) -> Result<Vec<T>, DataError> {
        self.gather_from(&Vec::from_iter(0..self.peers.worker().world_size), own)
    }

    /// The values of `ranks`. All workers call it, and may name different ones.
    pub(super) fn gather_from<T: Serialize + DeserializeOwned>(
        &self,
        ranks: &[usize],
        own: &T,
    ) -> Result<Vec<T>, DataError> {
        let garbled =
            |why| Problem::Elsewhere(format!("the workers run different releases ({why})"));
        let all = self.exchange(&serde_json::to_vec(own).map_err(garbled)?)?;
        ranks.iter().map(|&rank| Ok(serde_json::from_slice(&all[rank]).map_err(garbled)?)).collect()
    }

    /// Has one worker do `work`, and gives all its result, or its error.
    pub(super) fn on_rank<T: Serialize + DeserializeOwned>(
        &self,
        rank: usize,
        work: impl FnOnce() -> Result<T, DataError>,
    ) -> Result<T, DataError> {
        let (own, failure) = match (self.rank() == rank).then(work) {
            Some(Ok(value)) => (Ok(value), None),
            Some(Err(error)) => (Err(error.to_string()), Some(error)),
            None => (Err(String::new()), None),
        };
        let shared = self.wait(false).and_then(|()| self.gather_from(&[rank], &own));
        match failure {
            Some(error) => Err(error),
            None => Ok(shared?.remove(0).map_err(Problem::Elsewhere)?),
        }
    }
}

/// Equal for processes that may see each other in `/proc`.
fn host_name() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let processes = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    format!("{:?} {boot} {processes:?}", rustix::system::uname().nodename())
}
