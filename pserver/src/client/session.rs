//! What a client's operations share.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;

use super::link::Link;
use super::relay::Relay;
use super::settings::Settings;
use crate::proto::{CommitRequest, PrefetchRequest, Seat, Version};
use crate::replica::Replicated;
use crate::transport::ClientError;
use crate::transport::outbox::Outbox;

#[derive(Clone)]
pub(super) struct Session {
    pub links: Vec<Link>,
    /// By shard, its place among the settings' `hosts`.
    pub host_of: Vec<Option<usize>>,
    pub relay: Arc<Relay>,
    pub settings: Settings,
    /// The rounds sent so far, by optimizer.
    pub rounds: Arc<Mutex<BTreeMap<String, u64>>>,
    /// After a failed round the shards may differ, so every later operation fails too.
    pub failure: Arc<OnceLock<ClientError>>,
    /// Whether any table on any shard has a memory cap that refuses.
    pub may_refuse: Arc<AtomicBool>,
    /// By optimizer, the last decision on held gradients, until all shards have confirmed it.
    pub unconfirmed: Arc<Mutex<BTreeMap<String, CommitRequest>>>,
    /// By table, the way to each shard's newest copy, if the last listing found some on second replicas.
    pub newest_copies: Arc<Mutex<BTreeMap<String, Vec<Link>>>>,
}

impl Session {
    pub(super) fn new(links: Vec<Link>, settings: Settings) -> Self {
        let mut host_of = vec![None; links.len()];
        for (host, shards) in settings.hosts.iter().enumerate() {
            for &shard in shards {
                host_of[shard] = Some(host);
            }
        }
        let workers = settings.neighbours.as_ref().map_or(1, |neighbours| neighbours.workers);
        Self {
            relay: Arc::new(Relay::new(links.clone(), workers)),
            links,
            host_of,
            settings,
            rounds: Arc::default(),
            failure: Arc::default(),
            may_refuse: Arc::default(),
            unconfirmed: Arc::default(),
            newest_copies: Arc::default(),
        }
    }

    /// The same session, whose calls to other workers' shards go to `outbox`.
    pub(super) fn through(&self, outbox: &Arc<Outbox>) -> Self {
        Self { links: self.links.iter().map(|link| link.through(outbox)).collect(), ..self.clone() }
    }

    /// The same session with links to a table's newest copies, if those are others.
    pub(super) fn for_table(&self, table: &str) -> Option<Self> {
        Some(Self { links: self.newest_copies.lock().get(table)?.clone(), ..self.clone() })
    }

    pub(super) fn check_no_failure(&self) -> Result<(), ClientError> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) async fn on_all_shards<'a, T, F>(
        &'a self,
        call: impl Fn(&'a Link) -> F,
    ) -> Result<Vec<T>, ClientError>
    where
        F: Future<Output = Result<T, ClientError>>,
    {
        self.check_no_failure()?;
        let calls: Vec<F> = self.links.iter().map(call).collect();
        try_join_all(calls).await
    }

    /// Waits for all shards even if one fails, so that none is still at work afterwards.
    pub(super) async fn broadcast<C: Replicated>(
        &self,
        request: &C,
    ) -> Result<Vec<C::Reply>, ClientError> {
        let calls: Vec<_> = self.links.iter().map(|link| link.call(request.clone())).collect();
        join_all(calls).await.into_iter().collect()
    }

    /// A prefetch of no rows yet, at the version after all rounds sent so far.
    pub(super) fn latest_version(&self) -> PrefetchRequest {
        let version = |(name, &round): (&String, _)| Version { optimizer: name.clone(), round };
        let after = self.rounds.lock().iter().map(version).collect();
        PrefetchRequest { caller: self.settings.caller, after, lookups: Vec::new() }
    }

    pub(super) fn next_seat(&self, optimizer: &str) -> Seat {
        let mut rounds = self.rounds.lock();
        let round = rounds.entry(optimizer.to_owned()).or_default();
        *round += 1;
        self.seat(optimizer, *round)
    }

    pub(super) fn seat(&self, optimizer: &str, round: u64) -> Seat {
        let Settings { caller, worker, .. } = self.settings;
        let worker = worker as u32;
        Seat { caller, optimizer: optimizer.to_owned(), round, worker, ..Seat::default() }
    }
}
