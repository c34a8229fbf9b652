//! The client, its queue of operations, and its job.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore, mpsc};
use tonic::Code;

use super::exchange::ExchangeChannel;
use super::link::Link;
use super::lockstep::Lockstep;
use super::look_ahead::LOOK_AHEADS_PER_SHARD;
use super::lookup::Lookup;
use super::pending::PendingCall;
use super::relay::Relay;
use super::session::Session;
use super::settings::{Address, Settings};
use crate::limits;
use crate::proto::{HeartbeatRequest, JoinRequest, LeaveRequest};
use crate::transport::ClientError;

const HEARTBEATS_PER_LEASE: u32 = 10;

/// One worker's connection to all shards.
pub struct Client {
    pub(super) session: Arc<Session>,
    pub(super) lockstep: OnceLock<Lockstep>,
    pub(super) runtime: Handle,
    pub(super) look_aheads: Arc<Semaphore>,
    queue: mpsc::UnboundedSender<BoxFuture<'static, ()>>,
    /// The operations in the queue, or under way.
    unfinished: Arc<AtomicUsize>,
    /// Held by the operation that is under way.
    turn: Arc<Mutex<()>>,
}

/// While it lives, no operation of the client runs.
pub struct Turn {
    _guard: OwnedMutexGuard<()>,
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
        let links = Link::to_all(addresses, &settings)?;
        let (queue, mut operations) = mpsc::unbounded_channel::<BoxFuture<'static, ()>>();
        runtime.spawn(async move {
            while let Some(operation) = operations.recv().await {
                operation.await;
            }
        });
        Ok(Self {
            session: Arc::new(Session::new(links, settings)),
            lockstep: OnceLock::new(),
            runtime: runtime.clone(),
            look_aheads: Arc::new(Semaphore::new(LOOK_AHEADS_PER_SHARD * shards)),
            queue,
            unfinished: Arc::default(),
            turn: Arc::default(),
        })
    }

    /// Comes after all operations that were asked for so far, and at once if there are none.
    pub fn take_turn(&self) -> PendingCall<Turn> {
        let (sender, pending) = PendingCall::channel("a prefetch");
        let turn = self.turn.clone();
        if self.unfinished.load(SeqCst) == 0
            && let Ok(guard) = turn.clone().try_lock_owned()
        {
            sender.send(Ok(Turn { _guard: guard }));
        } else {
            let wait = async move { sender.send(Ok(Turn { _guard: turn.lock_owned().await })) };
            // If the runtime is gone, the dropped sender tells the pending call.
            let _ = self.queue.send(wait.boxed());
        }
        pending
    }

    pub(crate) fn relay(&self) -> Arc<Relay> {
        self.session.relay.clone()
    }

    pub fn shards(&self) -> usize {
        self.session.links.len()
    }

    /// Opens the channel with this name, which must be new.
    pub fn exchange_channel(&self, name: String) -> ExchangeChannel {
        let rounds = vec![0; self.shards()];
        let session = self.session.clone();
        ExchangeChannel { session, name, rounds }
    }

    pub(super) fn enqueue<T, F>(
        &self,
        call: &'static str,
        operation: impl FnOnce(Arc<Session>) -> F,
    ) -> PendingCall<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, ClientError>> + Send + 'static,
    {
        let (sender, pending) = PendingCall::channel(call);
        let unfinished = self.unfinished.clone();
        unfinished.fetch_add(1, SeqCst);
        let turn = self.turn.clone();
        let operation = operation(self.session.clone());
        let operation = async move {
            let guard = turn.lock().await;
            let result = operation.await;
            drop(guard);
            unfinished.fetch_sub(1, SeqCst);
            sender.send(result);
        };
        // If the runtime is gone, the dropped sender tells the pending call.
        let _ = self.queue.send(operation.boxed());
        pending
    }

    /// Introduces the job to every shard. This comes before everything else.
    pub fn join(&self) -> PendingCall<()> {
        self.enqueue("the start of the job", |session| async move {
            let Settings { caller, workers, timeout, lease, .. } = session.settings;
            let milliseconds = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
            let request = |link: &Link| JoinRequest {
                caller,
                workers: workers as u32,
                position: Some(link.position),
                timeout_ms: milliseconds(timeout),
                lease_ms: lease.map_or(0, milliseconds),
                name: session.settings.name.clone(),
                replicas: link.failover().map(|failover| failover.replicas.clone()),
            };
            session.on_all_shards(|link| link.call(request(link))).await.map(drop)
        })
    }

    /// Keeps the lease, if the settings have one, and replaces lost replicas, while `is_running` says
    /// so. One worker does this for its job, once it has joined.
    pub fn keep_alive(&self, is_running: impl Fn() -> bool + Clone + Send + Sync + 'static) {
        for failover in self.session.links.iter().filter_map(|link| link.failover().cloned()) {
            let is_running = is_running.clone();
            self.runtime.spawn(async move { failover.guard(is_running).await });
        }
        self.keep_lease(is_running);
    }

    pub(super) fn keep_lease(&self, is_running: impl Fn() -> bool + Clone + Send + 'static) {
        let Settings { caller, lease: Some(lease), .. } = self.session.settings else { return };
        for shard in 0..self.shards() {
            let session = Arc::downgrade(&self.session);
            let is_running = is_running.clone();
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
        let session = self.session.clone();
        let (sender, pending) = PendingCall::channel("the end of the job");
        self.runtime.spawn(async move {
            let request = LeaveRequest { caller: session.settings.caller, has_finished };
            sender.send(session.broadcast(&request).await.map(drop));
        });
        pending
    }

    /// Reads rows as they are after every round sent so far, in one call per host.
    pub fn prefetch(&self, lookups: Vec<Lookup>) {
        // The look-ups have pending calls of their own.
        let _ = self.enqueue("a prefetch", |session| async move {
            match lookups.first().and_then(|first| session.for_table(first.table())) {
                Some(steered) => steered.prefetch(lookups).await,
                None => session.prefetch(lookups).await,
            }
            Ok(())
        });
    }
}
