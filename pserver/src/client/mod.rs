//! A worker's side of the protocol.
//!
//! Every method returns at once with a [`PendingCall`]. Operations run in the background, each on all
//! shards at a time, and each starts only after all that were asked for before it.

mod exchange;
mod link;
mod lookup;
mod parts;
mod pending;
mod round;
mod selection;
mod send;
mod storage;
mod tables;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use exchange::ExchangeChannel;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all, try_join_all};
use link::Link;
pub(crate) use link::endpoint;
use lookup::Query;
pub use lookup::{Fetched, Lookup};
use parking_lot::Mutex;
pub use pending::{ClientError, PendingCall};
pub use selection::Selection;
pub use send::{Contribution, Gradient};
pub use tables::{Cursor, Listed, Page, Summary};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tonic::Code;

use crate::proto::{
    Caller, HeartbeatRequest, JoinRequest, LeaveRequest, Position, PrefetchRequest, Seat, Version,
};
use crate::{Call, Shard, limits};

/// The parts of one operation that may be on their way to one shard.
const CALLS_IN_FLIGHT: usize = 4;
const HEARTBEATS_PER_LEASE: u32 = 10;

/// Where a shard is.
pub enum Address {
    /// In this process.
    Local(Arc<Shard>),
    /// At `host:port`.
    Remote(String),
}

/// Who a client is, and how it calls.
#[derive(Clone)]
pub struct Settings {
    /// The job. A client without one only reads.
    pub caller: Option<Caller>,
    /// This client's rank.
    pub worker: usize,
    /// How many workers a round needs.
    pub workers: usize,
    /// Shown with every call.
    pub token: String,
    /// If set, calls use TLS, and servers must have a certificate from this authority, given in PEM.
    pub authority: Option<Vec<u8>>,
    /// The longest wait for the other workers.
    pub timeout: Duration,
    /// What the servers' messages call the job.
    pub name: String,
    /// How long the job may be silent before it loses its tables. If not set, its timeout.
    pub lease: Option<Duration>,
}

impl Settings {
    /// Without TLS. `seat` is the job, this client's rank and the number of workers; a client that
    /// only reads has none.
    pub fn new(seat: Option<(Caller, usize, usize)>, token: &str, timeout: Duration) -> Self {
        let (caller, worker, workers) =
            seat.map_or((None, 0, 0), |(caller, rank, size)| (Some(caller), rank, size));
        let (authority, name, lease) = Default::default();
        Self { caller, worker, workers, token: token.to_owned(), authority, timeout, name, lease }
    }
}

/// One worker's connection to all shards.
pub struct Client {
    session: Arc<Session>,
    runtime: Handle,
    queue: mpsc::UnboundedSender<BoxFuture<'static, ()>>,
}

struct Session {
    links: Vec<Link>,
    settings: Settings,
    /// The rounds sent so far, by optimizer.
    rounds: Mutex<BTreeMap<String, u64>>,
    /// After a failed round the shards may differ, so every later operation fails too.
    failure: OnceLock<ClientError>,
    /// Whether any table on any shard has a memory cap that refuses.
    may_refuse: AtomicBool,
}

impl Session {
    async fn on_all_shards<'a, T, F>(
        &'a self,
        call: impl Fn(usize, &'a Link) -> F,
    ) -> Result<Vec<T>, ClientError>
    where
        F: Future<Output = Result<T, ClientError>>,
    {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let calls: Vec<F> = self.links.iter().enumerate().map(|(n, link)| call(n, link)).collect();
        try_join_all(calls).await
    }

    /// Waits for all shards even if one fails, so that none is still at work afterwards.
    async fn ask_all<C: Call>(&self, request: &C) -> Result<Vec<C::Reply>, ClientError> {
        let calls: Vec<_> = self.links.iter().map(|link| link.call(request.clone())).collect();
        join_all(calls).await.into_iter().collect()
    }

    /// A prefetch of no rows yet, at the version after all rounds sent so far.
    fn latest_version(&self) -> PrefetchRequest {
        let version = |(name, &round): (&String, _)| Version { optimizer: name.clone(), round };
        let after = self.rounds.lock().iter().map(version).collect();
        PrefetchRequest { caller: self.settings.caller, after, lookups: Vec::new() }
    }

    fn next_seat(&self, optimizer: &str) -> Seat {
        let mut rounds = self.rounds.lock();
        let round = rounds.entry(optimizer.to_owned()).or_default();
        *round += 1;
        self.seat(optimizer, *round)
    }

    fn seat(&self, optimizer: &str, round: u64) -> Seat {
        let (caller, worker) = (self.settings.caller, self.settings.worker as u32);
        Seat { caller, optimizer: optimizer.to_owned(), round, worker, ..Seat::default() }
    }
}

impl Client {
    /// A client for the shards at `addresses`, in shard order, whose calls run on `runtime`.
    pub fn new(
        addresses: Vec<Address>,
        settings: Settings,
        runtime: &Handle,
    ) -> Result<Self, ClientError> {
        let _context = runtime.enter();
        let shards = addresses.len();
        // A shard in this process is called by every worker.
        let has_own = addresses.iter().any(|address| matches!(address, Address::Local(_)));
        limits::reserve_descriptors(shards + if has_own { settings.workers } else { 0 })
            .map_err(|error| ClientError::new(Code::FailedPrecondition, error.to_string()))?;
        let link = |(shard, address)| Link::new((shard, shards), address, &settings);
        let links = addresses.into_iter().enumerate().map(link).collect::<Result<_, _>>()?;
        let (queue, mut operations) = mpsc::unbounded_channel::<BoxFuture<'static, ()>>();
        runtime.spawn(async move {
            while let Some(operation) = operations.recv().await {
                operation.await;
            }
        });
        let session = Session {
            links,
            settings,
            rounds: Mutex::default(),
            failure: OnceLock::new(),
            may_refuse: AtomicBool::new(false),
        };
        Ok(Self { session: Arc::new(session), runtime: runtime.clone(), queue })
    }

    /// The number of shards.
    pub fn shards(&self) -> usize {
        self.session.links.len()
    }

    /// Opens the channel with this name, which must be new.
    pub fn exchange_channel(&self, name: String) -> ExchangeChannel {
        let (session, runtime) = (self.session.clone(), self.runtime.clone());
        ExchangeChannel { session, runtime, name, rounds: vec![0; self.shards()] }
    }

    fn enqueue<T, F>(
        &self,
        call: &'static str,
        operation: impl FnOnce(Arc<Session>) -> F,
    ) -> PendingCall<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, ClientError>> + Send + 'static,
    {
        let (promise, pending) = pending::promise(call);
        let operation = operation(self.session.clone()).map(|result| promise.keep(result));
        // If the runtime is gone, the dropped promise tells the pending call.
        let _ = self.queue.send(operation.boxed());
        pending
    }

    /// Introduces the job to every shard. This comes before everything else.
    pub fn join(&self) -> PendingCall<()> {
        self.enqueue("the start of the job", |session| async move {
            let Settings { caller, workers, timeout, lease, .. } = session.settings;
            let milliseconds = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
            let request = |shard: usize| JoinRequest {
                caller,
                workers: workers as u32,
                position: Some(Position {
                    shard: shard as u32,
                    shards: session.links.len() as u32,
                }),
                timeout_ms: milliseconds(timeout),
                lease_ms: lease.map_or(0, milliseconds),
                name: session.settings.name.clone(),
            };
            session.on_all_shards(|shard, link| link.call(request(shard))).await.map(drop)
        })
    }

    /// Keeps the lease, if the settings have one, while `is_running` says so and this client lives.
    /// One worker does this for its job, once it has joined.
    pub fn keep_alive(&self, is_running: impl Fn() -> bool + Clone + Send + 'static) {
        let Settings { caller, lease: Some(lease), .. } = self.session.settings else { return };
        for shard in 0..self.shards() {
            let (session, is_running) = (Arc::downgrade(&self.session), is_running.clone());
            self.runtime.spawn(async move {
                loop {
                    tokio::time::sleep(lease / HEARTBEATS_PER_LEASE).await;
                    let Some(session) = session.upgrade().filter(|_| is_running()) else { return };
                    let beat =
                        session.links[shard].call_once(&HeartbeatRequest { caller }, lease).await;
                    // The job's next call learns why.
                    if beat == Some(Code::FailedPrecondition) {
                        return;
                    }
                }
            });
        }
    }

    /// Tells every shard that the job has ended. It does not wait for earlier operations.
    pub fn leave(&self, has_finished: bool) -> PendingCall<()> {
        let (session, (promise, pending)) =
            (self.session.clone(), pending::promise("the end of the job"));
        self.runtime.spawn(async move {
            let request = LeaveRequest { caller: session.settings.caller, has_finished };
            promise.keep(session.ask_all(&request).await.map(drop));
        });
        pending
    }

    /// Reads rows as they are after every round sent so far, in one call per shard.
    pub fn prefetch(&self, lookups: Vec<Lookup>) {
        // The look-ups have pending calls of their own.
        let _ = self.enqueue("a prefetch", |session| async move {
            let (version, wanted) = (&session.latest_version(), &lookups);
            let answers = session.on_all_shards(|shard, link| async move {
                lookup::ask(link, version, &Query::all(wanted, shard, link)).await
            });
            let answers = answers.await;
            lookup::serve(lookups, answers);
            Ok(())
        });
    }
}
