//! Where each shard lives. Events go in and news come out; there is no I/O and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// A primary moves on by 1 itself when its backup has caught up, so the map's own moves are longer.
const AFTER_A_LOSS: u64 = 2;

/// Where one shard lives.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub epoch: u64,
    /// Replica 0 is on the server that has the shard's number, and replica 1 on its partner.
    pub primary: usize,
    /// Whether the other replica has all that the primary has answered.
    pub has_backup: bool,
}

impl Place {
    pub(crate) const FIRST: Self = Self { epoch: 0, primary: 0, has_backup: true };
}

/// What someone has found. It counts only if the shard is still in that epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// A replica cannot go on. It is `silent` if its server gave no answer.
    Lost {
        shard: usize,
        epoch: u64,
        replica: usize,
        is_silent: bool,
        why: String,
    },
    CaughtUp {
        shard: usize,
        epoch: u64,
    },
    /// The other replica answers, but refuses the copy.
    Stuck {
        shard: usize,
        why: String,
    },
    /// The launcher has seen its process end.
    ServerEnded {
        server: usize,
        how: String,
    },
}

/// For each shard, the server of its second replica. That is on another host wherever no host has
/// more than half of the servers.
pub(crate) fn partner_of(addresses: &[String]) -> Vec<usize> {
    let mut by_host: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (server, address) in addresses.iter().enumerate() {
        by_host.entry(address.rsplit_once(':').map_or("", |it| it.0)).or_default().push(server);
    }
    let shift = by_host.values().map(Vec::len).max().filter(|_| by_host.len() > 1).unwrap_or(1);
    let ring: Vec<usize> = by_host.into_values().flatten().collect();
    let mut partners = vec![0; ring.len()];
    for (at, &server) in ring.iter().enumerate() {
        partners[server] = ring[(at + shift) % ring.len()];
    }
    partners
}

#[derive(Clone, Debug)]
pub struct ReplicaMap {
    addresses: Vec<String>,
    partners: Vec<usize>,
    pub places: Vec<Place>,
    /// The servers that were last heard of as silent.
    silent: BTreeSet<usize>,
    last_refusal: String,
}

impl ReplicaMap {
    pub fn new(addresses: Vec<String>) -> Self {
        Self {
            partners: partner_of(&addresses),
            places: vec![Place::FIRST; addresses.len()],
            addresses,
            silent: BTreeSet::new(),
            last_refusal: String::new(),
        }
    }

    fn server_of(&self, shard: usize, replica: usize) -> usize {
        [shard, self.partners[shard]][replica]
    }

    fn name_of(&self, shard: usize, replica: usize) -> String {
        let server = self.server_of(shard, replica);
        format!("server {server} at {}", self.addresses[server])
    }

    /// The shards that have a replica on `server`, each with that replica.
    fn replicas_on(&self, server: usize) -> Vec<(usize, usize)> {
        let all = (0..self.places.len()).flat_map(|shard| [(shard, 0), (shard, 1)]);
        all.filter(|&(shard, replica)| self.server_of(shard, replica) == server).collect()
    }

    fn is_current(&self, (shard, replica): (usize, usize)) -> bool {
        self.places[shard].has_backup || self.places[shard].primary == replica
    }

    /// The servers that give no answer and that no shard needs, so that they may be killed.
    pub fn expendable(&self) -> Vec<usize> {
        let is_needed = |server| self.replicas_on(server).into_iter().any(|it| self.is_current(it));
        self.silent.iter().copied().filter(|&server| !is_needed(server)).collect()
    }

    /// Returns what the user should hear, or why the job cannot go on.
    pub fn apply(&mut self, event: Event) -> Result<Vec<String>, String> {
        let is_now =
            |shard: usize, epoch| self.places.get(shard).is_some_and(|it| it.epoch == epoch);
        let mut news = Vec::new();
        match event {
            Event::Lost { shard, epoch, replica: replica @ 0..2, is_silent, why }
                if is_now(shard, epoch) =>
            {
                if is_silent {
                    self.silent.insert(self.server_of(shard, replica));
                }
                news.extend(self.lose(shard, replica, &why)?);
            }
            Event::CaughtUp { shard, epoch } if is_now(shard, epoch) => {
                let place = self.places[shard];
                self.places[shard] = Place { epoch: epoch + 1, has_backup: true, ..place };
                self.silent.remove(&self.server_of(shard, 1 - place.primary));
                if self.places.iter().all(|place| place.has_backup) {
                    news.push("the job is safe again: every shard has two copies".to_owned());
                }
            }
            Event::Stuck { shard, why } if why != self.last_refusal => {
                news.push(format!("warning: shard {shard} cannot get a second copy: {why}"));
                self.last_refusal = why;
            }
            Event::ServerEnded { server, how } => {
                self.silent.remove(&server);
                for (shard, replica) in self.replicas_on(server) {
                    news.extend(self.lose(shard, replica, &format!("its process ended, {how}"))?);
                }
            }
            _ => {}
        }
        Ok(news)
    }

    fn lose(&mut self, shard: usize, replica: usize, why: &str) -> Result<Option<String>, String> {
        let Place { epoch, primary, has_backup } = self.places[shard];
        let [lost, other] = [replica, 1 - replica].map(|replica| self.name_of(shard, replica));
        if primary == replica && !has_backup {
            return Err(format!(
                "both copies of shard {shard} are lost: that on {lost} ({why}), before that on {other} had caught up"
            ));
        }
        self.places[shard] =
            Place { epoch: epoch + AFTER_A_LOSS, primary: 1 - replica, has_backup: false };
        Ok(has_backup.then(|| {
            format!(
                "shard {shard} goes on with one copy, on {other}, and without that on {lost}: {why}"
            )
        }))
    }
}

/// A worker's line to whoever keeps the map.
pub struct Arbiter {
    /// Set it whenever the map has changed.
    pub places: watch::Sender<Vec<Place>>,
    pub(crate) report: Box<dyn Fn(Event) + Send + Sync>,
}

impl Arbiter {
    pub fn new(shards: usize, report: impl Fn(Event) + Send + Sync + 'static) -> Arc<Self> {
        let places = watch::Sender::new(vec![Place::FIRST; shards]);
        Arc::new(Self { places, report: Box::new(report) })
    }

    /// One that keeps the map itself, for the last worker of a job that has failed. Its epochs are
    /// past any that this one has not heard of.
    pub(crate) fn successor(&self, addresses: Vec<String>) -> Arc<Self> {
        let mut map =
            ReplicaMap { places: self.places.borrow().clone(), ..ReplicaMap::new(addresses) };
        for place in &mut map.places {
            place.epoch += 8 * AFTER_A_LOSS;
        }
        let places = watch::Sender::new(map.places.clone());
        let (map, sender) = (Mutex::new(map), places.clone());
        let report = move |event| {
            let mut map = map.lock();
            // The call that has lost both copies fails by itself.
            let _ = map.apply(event);
            sender.send_replace(map.places.clone());
        };
        Arc::new(Self { places, report: Box::new(report) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(hosts: &str) -> Vec<String> {
        hosts.chars().zip(1..).map(|(host, port)| format!("{host}:{port}")).collect()
    }

    #[test]
    fn each_server_has_one_second_replica_and_it_is_of_another_host_where_that_can_be() {
        for (hosts, apart) in [("aa", 0), ("ab", 2), ("aabb", 4), ("abcab", 5), ("aaab", 2)] {
            let partners = partner_of(&addresses(hosts));
            assert_eq!(BTreeSet::from_iter(&partners).len(), hosts.len());
            let pairs = || partners.iter().copied().enumerate();
            assert!(pairs().all(|(own, other)| own != other), "{hosts}");
            let hosts = hosts.as_bytes();
            assert_eq!(pairs().filter(|&(own, other)| hosts[own] != hosts[other]).count(), apart);
        }
    }

    #[test]
    fn late_reports_change_nothing_and_the_last_copy_is_never_given_up_in_silence() {
        let mut map = ReplicaMap::new(addresses("ab"));
        let lost = |shard, epoch, replica| Event::Lost {
            shard,
            epoch,
            replica,
            is_silent: true,
            why: "no answer".to_owned(),
        };
        assert_eq!(map.apply(lost(0, 0, 0)).unwrap().len(), 1);
        assert_eq!(map.apply(lost(0, 0, 1)), Ok(Vec::new()));
        assert_eq!(map.places[0], Place { epoch: 2, primary: 1, has_backup: false });
        assert_eq!(map.expendable(), [0; 0]);
        map.apply(lost(1, 0, 1)).unwrap();
        assert_eq!(map.expendable(), [0]);

        let ended = |server| Event::ServerEnded { server, how: "signal 9".to_owned() };
        map.apply(ended(0)).unwrap();
        map.apply(Event::CaughtUp { shard: 0, epoch: 2 }).unwrap();
        assert!(map.clone().apply(ended(1)).unwrap_err().contains("both copies of shard 0"));
        assert_eq!(map.apply(Event::CaughtUp { shard: 0, epoch: 4 }), Ok(Vec::new()));
        assert!(map.apply(Event::CaughtUp { shard: 1, epoch: 4 }).unwrap()[0].contains("safe"));
        assert!(map.apply(ended(1)).is_ok());
    }
}
