//! The threads on which a process makes its calls and, if it has one, serves its shard.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use rowferry_kernels::Executor;
use tokio::runtime::{Builder, Handle, Runtime};
use tonic::Status;

/// One I/O thread keeps this many compute threads busy.
const THREADS_PER_IO_THREAD: usize = 4;
/// Work on fewer values than this takes less time than handing it to another thread.
const INLINE_VALUES: usize = 1 << 15;

/// Threads for I/O and for passes over rows. Dropping them does not wait for work in progress.
pub struct Threads {
    runtime: Option<Runtime>,
    handle: Handle,
    executor: Arc<Executor>,
}

impl Threads {
    /// Threads for a process that may keep `budget` cores busy.
    pub fn start(budget: usize) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(budget.div_ceil(THREADS_PER_IO_THREAD))
            // Only names of hosts, the metrics page and look-aheads go there, the last in their order.
            .max_blocking_threads(1)
            .thread_name("rf-io")
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let executor = Arc::new(Executor::new(budget)?);
        Ok(Self { handle, runtime: Some(runtime), executor })
    }

    /// Where calls run.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Who shares a pass over many rows.
    pub fn executor(&self) -> &Arc<Executor> {
        &self.executor
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

thread_local!(static COMPUTES_INLINE: Cell<bool> = const { Cell::new(false) });

/// While it lives, this thread does long passes itself, because it would only wait for them.
pub(crate) struct InlineCompute(());

impl InlineCompute {
    pub(crate) fn begin() -> Self {
        COMPUTES_INLINE.set(true);
        Self(())
    }
}

impl Drop for InlineCompute {
    fn drop(&mut self) {
        COMPUTES_INLINE.set(false);
    }
}

/// Runs `work` to its end even if the call is cancelled, and off the I/O thread if it is long.
pub(crate) async fn compute<T: Send + 'static>(
    executor: &Executor,
    values: usize,
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    if values < INLINE_VALUES || COMPUTES_INLINE.get() {
        return work();
    }
    let (sender, receiver) = tokio::sync::oneshot::channel();
    executor.spawn(move || drop(sender.send(work())));
    receiver.await.map_err(|error| Status::internal(error.to_string()))?
}
