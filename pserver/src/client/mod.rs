//! A worker's side of the protocol.
//!
//! Every method returns at once with a [`Ticket`]. Operations run in the background, each on all
//! shards at a time, and each starts only after all that were asked for before it.

mod lane;
mod link;
mod lookup;
mod parts;
mod selection;
mod send;
mod ticket;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, try_join_all};
pub use lane::Lane;
use link::Link;
use lookup::Query;
pub use lookup::{Fetched, Lookup};
use parking_lot::Mutex;
pub use selection::Selection;
pub use send::{Contribution, Gradient};
pub use ticket::{ClientError, Ticket};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::Shard;
use crate::proto::{
    self, Caller, DeclareRequest, JoinRequest, Position, PrefetchRequest, Seat, SummarizeRequest,
    Version,
};

/// The parts of one operation that may be on their way to one shard.
const CALLS_IN_FLIGHT: usize = 4;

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
    /// The job.
    pub caller: Caller,
    /// This client's rank.
    pub worker: usize,
    /// How many workers a round needs.
    pub workers: usize,
    /// Shown with every call.
    pub token: String,
    /// The longest wait for the other workers.
    pub timeout: Duration,
}

/// A table's size and hash over all shards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// The rows stored.
    pub rows: u64,
    /// A hash of their ids and weights that does not depend on the sharding.
    pub digest: u128,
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

    /// A prefetch of no rows yet, at the version after all rounds sent so far.
    fn latest_version(&self) -> PrefetchRequest {
        let version = |(name, &round): (&String, _)| Version { optimizer: name.clone(), round };
        let after = self.rounds.lock().iter().map(version).collect();
        PrefetchRequest { caller: Some(self.settings.caller), after, lookups: Vec::new() }
    }

    fn next_seat(&self, optimizer: &str) -> Seat {
        let mut rounds = self.rounds.lock();
        let round = rounds.entry(optimizer.to_owned()).or_default();
        *round += 1;
        self.seat(optimizer, *round)
    }

    fn seat(&self, optimizer: &str, round: u64) -> Seat {
        let (caller, worker) = (Some(self.settings.caller), self.settings.worker as u32);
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
        let links = addresses.into_iter().enumerate().map(|(n, at)| Link::new(n, at, &settings));
        let links = links.collect::<Result<_, _>>()?;
        let (queue, mut operations) = mpsc::unbounded_channel::<BoxFuture<'static, ()>>();
        runtime.spawn(async move {
            while let Some(operation) = operations.recv().await {
                operation.await;
            }
        });
        let session =
            Session { links, settings, rounds: Mutex::default(), failure: OnceLock::new() };
        Ok(Self { session: Arc::new(session), runtime: runtime.clone(), queue })
    }

    /// The number of shards.
    pub fn shards(&self) -> usize {
        self.session.links.len()
    }

    /// Opens the lane with this name, which must be new.
    pub fn lane(&self, name: String) -> Lane {
        let (session, runtime) = (self.session.clone(), self.runtime.clone());
        Lane { session, runtime, name, rounds: vec![0; self.shards()] }
    }

    fn enqueue<T, F>(&self, operation: impl FnOnce(Arc<Session>) -> F) -> Ticket<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, ClientError>> + Send + 'static,
    {
        let (promise, ticket) = ticket::promise();
        let operation = operation(self.session.clone()).map(|result| promise.keep(result));
        // If the runtime is gone, the dropped promise tells the ticket.
        let _ = self.queue.send(operation.boxed());
        ticket
    }

    /// Introduces the job to every shard. This comes before everything else.
    pub fn join(&self) -> Ticket<()> {
        self.enqueue(|session| async move {
            let Settings { caller, workers, timeout, .. } = session.settings;
            let request = |shard: usize| JoinRequest {
                caller: Some(caller),
                workers: workers as u32,
                position: Some(Position {
                    shard: shard as u32,
                    shards: session.links.len() as u32,
                }),
                timeout_ms: timeout.as_millis().try_into().unwrap_or(u64::MAX),
            };
            session.on_all_shards(|shard, link| link.join(request(shard))).await.map(drop)
        })
    }

    /// Creates a table on every shard, or checks the one that is there.
    pub fn declare(&self, table: proto::Table) -> Ticket<()> {
        let request = DeclareRequest { table: Some(table) };
        self.enqueue(|session| async move {
            session.on_all_shards(|_, link| link.declare(request.clone())).await.map(drop)
        })
    }

    /// Reads rows as they are after every round sent so far, in one call per shard.
    pub fn prefetch(&self, lookups: Vec<Lookup>) {
        // The look-ups have tickets of their own.
        let _ = self.enqueue(|session| async move {
            let (version, wanted) = (&session.latest_version(), &lookups);
            let answers = session.on_all_shards(|shard, link| async move {
                lookup::ask(link, version, &Query::all(wanted, shard, link)).await
            });
            let answers = answers.await;
            lookup::serve(lookups, answers);
            Ok(())
        });
    }

    /// Sends this worker's part of the next round; the ticket is served once all shards have
    /// applied the round. `lookups` ride along, and read the rows as they are after it.
    pub fn send(&self, contribution: Contribution, lookups: Vec<Lookup>) -> Ticket<()> {
        self.enqueue(|session| async move {
            let seat = session.next_seat(&contribution.optimizer);
            let version = session.latest_version();
            let deliver =
                |shard, link| contribution.deliver((shard, link), &seat, &lookups, &version);
            let answers = session.on_all_shards(deliver).await;
            let failure = answers.as_ref().err().map(|e| session.failure.get_or_init(|| e.clone()));
            lookup::serve(lookups, answers);
            failure.cloned().map_or(Ok(()), Err)
        })
    }

    /// Counts and hashes a table's rows.
    pub fn summarize(&self, table: &str) -> Ticket<Summary> {
        let request = SummarizeRequest { table: table.to_owned() };
        self.enqueue(|session| async move {
            let shards = session.on_all_shards(|_, link| link.summarize(request.clone())).await?;
            Ok(shards.iter().fold(Summary::default(), |sum, shard| {
                let digest = u128::from(shard.digest_high) << 64 | u128::from(shard.digest_low);
                Summary { rows: sum.rows + shard.rows, digest: sum.digest.wrapping_add(digest) }
            }))
        })
    }
}
