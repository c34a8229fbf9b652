//! The threads on which a process makes its calls and, if it has one, serves its shard.

use std::io;
use std::sync::Arc;

use rowferry_kernels::Executor;
use tokio::runtime::{Builder, Handle, Runtime};

/// One I/O thread keeps this many compute threads busy.
const THREADS_PER_IO_THREAD: usize = 4;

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
            // Only names of hosts and the metrics page are looked up there.
            .max_blocking_threads(1)
            .thread_name("rf-io")
            .enable_all()
            .build()?;
        let (handle, executor) = (runtime.handle().clone(), Arc::new(Executor::new(budget)?));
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
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
