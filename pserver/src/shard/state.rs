//! A shard, from its start to its close.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rowferry_kernels::Executor;
use rowferry_table::Resources;
use tokio::sync::watch;
use tonic::Status;

use super::metrics::CallMetrics;
use super::storage::Storage;
use crate::catalog::Catalog;
use crate::protocol::MemoryCap;
use crate::round::Jobs;
use crate::transport::Neighbours;

/// One shard of every table.
pub struct Shard {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) jobs: Jobs,
    pub(crate) storage: Storage,
    pub(crate) calls: CallMetrics,
    /// Where the other shards of its host are, if it belongs to one job.
    pub(crate) neighbours: OnceLock<Arc<Neighbours>>,
    /// The replica of another shard that the same server holds.
    second: OnceLock<Arc<Shard>>,
    is_closed: watch::Sender<bool>,
    pub(super) has_freed_memory: Arc<AtomicBool>,
}

impl Shard {
    /// An empty shard. It learns its position from the first job that joins.
    pub fn new(cap: Option<MemoryCap>, storage: Storage, executor: Arc<Executor>) -> Arc<Self> {
        Self::with_spill_dir(cap, None, storage, executor)
    }

    /// Like `new`, for a server whose tables may spill.
    pub fn with_spill_dir(
        cap: Option<MemoryCap>,
        spill_dir: Option<PathBuf>,
        storage: Storage,
        executor: Arc<Executor>,
    ) -> Arc<Self> {
        Self::with_resources(
            Resources::of_server(cap.map(Into::into), spill_dir, executor),
            storage,
        )
    }

    /// A shard that only its own job can call, which may have it write anywhere.
    pub fn of_job(executor: Arc<Executor>) -> Arc<Self> {
        Self::with_resources(Resources::new(executor), Storage::Anywhere)
    }

    pub fn with_resources(resources: Resources, storage: Storage) -> Arc<Self> {
        Arc::new(Self {
            catalog: Arc::new(Catalog::new(resources)),
            jobs: Jobs::default(),
            storage,
            calls: CallMetrics::new().expect("its names and buckets are valid"),
            neighbours: OnceLock::new(),
            second: OnceLock::new(),
            is_closed: watch::Sender::new(false),
            has_freed_memory: Arc::default(),
        })
    }

    pub(crate) fn second(&self) -> Option<&Arc<Shard>> {
        self.second.get()
    }

    /// It shares this one's memory cap, threads, metrics and end.
    pub(crate) fn second_or_new(&self) -> &Arc<Shard> {
        self.second.get_or_init(|| {
            let catalog = || Arc::new(Catalog::new(self.catalog.resources.clone()));
            Arc::new(Self {
                catalog: self.catalog.beside.get_or_init(catalog).clone(),
                jobs: Jobs::default(),
                storage: self.storage.clone(),
                calls: self.calls.clone(),
                neighbours: OnceLock::new(),
                second: OnceLock::new(),
                is_closed: self.is_closed.clone(),
                has_freed_memory: self.has_freed_memory.clone(),
            })
        })
    }

    /// Replica 0 of this shard, and then replica 1 of another if there is one.
    pub(crate) fn replicas(&self) -> impl Iterator<Item = &Shard> {
        [self].into_iter().chain(self.second().map(Arc::as_ref))
    }

    pub(super) fn executor(&self) -> &Executor {
        &self.catalog.resources.executor
    }

    /// Frees what jobs that have vanished by `now` left behind.
    pub fn sweep(&self, now: Instant) {
        for replica in self.replicas() {
            self.has_freed_memory.fetch_or(replica.jobs.sweep(now), Relaxed);
        }
    }

    /// Whether a round was abandoned or a table dropped since the last time that this was asked.
    pub fn has_freed_memory(&self) -> bool {
        self.has_freed_memory.swap(false, Relaxed)
    }

    /// Logs the rows that are in no checkpoint, for a server that ends without saving them.
    pub fn log_lost_rows(&self) {
        for entry in self.replicas().flat_map(|replica| replica.catalog.entries()) {
            let state = entry.state();
            let has_twin =
                state.standing.is_some_and(|it| it.is_fenced || it.term > 0 && !it.is_alone);
            if !state.is_empty && state.saved_in.is_none() && !has_twin {
                tracing::error!(table = ?entry.name(), rows = state.rows, "lost rows that are in no checkpoint");
            }
        }
    }

    /// Ends every parked call with an error, now and from here on.
    pub fn close(&self) {
        self.is_closed.send_replace(true);
    }

    pub fn is_closed(&self) -> bool {
        *self.is_closed.borrow()
    }

    /// Returns once the shard has been closed, by [`Self::close`] or by a call to terminate.
    pub async fn closed(&self) {
        // The sender lives in `self`, so this wait cannot fail.
        let _ = self.is_closed.subscribe().wait_for(|is_closed| *is_closed).await;
    }

    pub(crate) async fn unless_closed<T>(
        &self,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        tokio::select! {
            biased;
            result = call => result,
            () = self.closed() => Err(Status::aborted("the server is shutting down")),
        }
    }
}
