//! A shard: its tables, and the jobs that use them.
//!
//! `service` answers each call. A worker calls the shard in its own process through the same
//! methods as gRPC does.

mod catalog;
mod entry;
mod exchange;
mod jobs;
mod lease;
mod meeting;
mod merge;
mod ownership;
mod requests;
mod service;
mod snapshot;
mod step;
mod storage;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use catalog::Catalog;
pub use entry::out_of_range;
use jobs::Jobs;
use rowferry_kernels::Executor;
pub use service::Call;
pub(crate) use service::{SERVICE, answer_body};
pub use snapshot::Snapshots;
pub use storage::{Storage, is_damage, sync_folder, verify_files};
use tokio::sync::watch;
use tonic::Status;

use crate::MemoryCap;
use crate::metrics::{Calls, Census};

/// Work on fewer values than this takes less time than handing it to another thread.
const INLINE_VALUES: usize = 1 << 15;

/// One shard of every table.
pub struct Shard {
    catalog: Arc<Catalog>,
    jobs: Jobs,
    storage: Storage,
    pub(crate) calls: Calls,
    is_closed: watch::Sender<bool>,
    has_freed_memory: AtomicBool,
}

impl Shard {
    /// An empty shard. It learns its position from the first job that joins.
    pub fn new(cap: Option<MemoryCap>, storage: Storage, executor: Arc<Executor>) -> Arc<Self> {
        let (jobs, calls, is_closed, has_freed_memory) = Default::default();
        Arc::new(Self {
            catalog: Arc::new(Catalog::new(cap, executor)),
            jobs,
            storage,
            calls,
            is_closed,
            has_freed_memory,
        })
    }

    pub(crate) fn census(&self) -> Census {
        let (jobs, waiting_ranks) = self.jobs.census();
        let tables = self.catalog.entries().into_iter().map(|entry| {
            let table = entry.table.read();
            (entry.spec.name().to_owned(), table.stored_rows() as u64, table.bytes())
        });
        Census { jobs, waiting_ranks, tables: tables.collect() }
    }

    /// Frees what jobs that have vanished by `now` left behind.
    pub fn sweep(&self, now: Instant) {
        self.has_freed_memory.fetch_or(self.jobs.sweep(now), Relaxed);
    }

    /// Whether a round was abandoned or a table dropped since the last time that this was asked.
    pub fn has_freed_memory(&self) -> bool {
        self.has_freed_memory.swap(false, Relaxed)
    }

    /// Logs the rows that are in no checkpoint, for a server that ends without saving them.
    pub fn log_lost_rows(&self) {
        for entry in self.catalog.entries() {
            let state = entry.state();
            if !state.is_empty && state.saved_in.is_none() {
                tracing::error!(table = ?entry.name(), rows = state.rows, "lost rows that are in no checkpoint");
            }
        }
    }

    /// Ends every parked call with an error, now and from here on.
    pub fn close(&self) {
        self.is_closed.send_replace(true);
    }

    /// Whether it has been closed.
    pub fn is_closed(&self) -> bool {
        *self.is_closed.borrow()
    }

    /// Returns once the shard has been closed, by [`Self::close`] or by a call to terminate.
    pub async fn closed(&self) {
        // The sender lives in `self`, so this wait cannot fail.
        let _ = self.is_closed.subscribe().wait_for(|is_closed| *is_closed).await;
    }

    async fn unless_closed<T>(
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

/// Runs `work` to its end even if the call is cancelled, and off the I/O thread if it is long.
async fn compute<T: Send + 'static>(
    executor: &Executor,
    values: usize,
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    if values < INLINE_VALUES {
        return work();
    }
    let (sender, receiver) = tokio::sync::oneshot::channel();
    executor.spawn(move || drop(sender.send(work())));
    receiver.await.map_err(|error| Status::internal(error.to_string()))?
}
