//! What a client's operations share.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;

use super::link::Link;
use super::outbox::Outbox;
use super::settings::Settings;
use crate::proto::{PrefetchRequest, Seat, Version};
use crate::shard::Call;
use crate::transport::ClientError;

pub(super) struct Session {
    pub links: Vec<Link>,
    pub settings: Settings,
    /// The rounds sent so far, by optimizer.
    pub rounds: Arc<Mutex<BTreeMap<String, u64>>>,
    /// After a failed round the shards may differ, so every later operation fails too.
    pub failure: Arc<OnceLock<ClientError>>,
    /// Whether any table on any shard has a memory cap that refuses.
    pub may_refuse: Arc<AtomicBool>,
}

impl Session {
    /// The same session, whose calls to other workers' shards go to `outbox`.
    pub(super) fn through(&self, outbox: &Arc<Outbox>) -> Self {
        Self {
            links: self.links.iter().map(|link| link.through(outbox)).collect(),
            settings: self.settings.clone(),
            rounds: self.rounds.clone(),
            failure: self.failure.clone(),
            may_refuse: self.may_refuse.clone(),
        }
    }

    pub(super) async fn on_all_shards<'a, T, F>(
        &'a self,
        call: impl Fn(&'a Link) -> F,
    ) -> Result<Vec<T>, ClientError>
    where
        F: Future<Output = Result<T, ClientError>>,
    {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let calls: Vec<F> = self.links.iter().map(call).collect();
        try_join_all(calls).await
    }

    /// Waits for all shards even if one fails, so that none is still at work afterwards.
    pub(super) async fn broadcast<C: Call>(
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
