//! A process's membership in a training job.

use std::fmt::{self, Display};
use std::ops::Deref;
use std::sync::{Arc, Once};

use parking_lot::Mutex;
use rowferry_cluster::{SignalWatch, Worker, variables};

use super::group::Group;
use super::state::JobState;
use crate::{Place, Plan, Result};

/// One rank of a training job. It dereferences to [`Group`], which has the collectives.
///
/// End it with [`finish`](Self::finish). Dropping it in any other way, as `?` or a panic does,
/// ends the whole job at once, so that no rank is left waiting.
pub struct Job {
    group: Group,
    plan_shown: Once,
    /// From the first `should_stop` to the end of the job.
    watch: Mutex<Option<Arc<SignalWatch>>>,
}

impl Job {
    pub(super) fn new(worker: Worker) -> Self {
        let group = Group { state: Arc::new(JobState::new(worker)), name: Arc::default() };
        Self { group, plan_shown: Once::new(), watch: Mutex::default() }
    }

    /// This rank's number among the ranks on its host, from 0.
    pub fn local_rank(&self) -> usize {
        self.state.worker.local_rank
    }

    /// This rank's GPU, or the CPU if it sees none. The ranks of a host take its GPUs in turn.
    pub fn place(&self) -> Place {
        self.state.worker.gpu.map_or(Place::Cpu, Place::Cuda)
    }

    /// How many compute threads this rank has. Unless set, they take no cores from another rank.
    pub fn threads(&self) -> usize {
        self.state.executor().threads()
    }

    /// Runs `program` on this rank's compute threads. Rayon's calls within it use those threads, so
    /// that a model shares them with the tables instead of competing for the cores. The program occupies
    /// one of the threads, so further calls wait while all are taken.
    pub fn install<T: Send>(&self, program: impl FnOnce() -> T + Send) -> T {
        self.state.executor().install(program)
    }

    /// The bytes of memory that this process may use: the host's, or less under a cgroup's limit.
    pub fn usable_memory(&self) -> u64 {
        rowferry_pserver::usable_memory()
    }

    /// The route of every variable declared so far.
    pub fn plan(&self) -> Plan {
        self.state.worker.plan.lock().clone()
    }

    /// Waits until the servers have applied this rank's last committed step. Prefetches need no
    /// such wait: it is for timing, and for readers outside the job.
    pub fn flush(&self) -> Result<()> {
        self.state.wait_for_last_round()
    }

    /// Whether SIGINT or SIGTERM has reached the launcher or any rank. This is a collective call,
    /// so all ranks get the same answer. Ask after each step; then save, and finish the job. After a
    /// step with dense weights it costs nothing, and tells of the signals that came before their allreduce.
    ///
    /// From the first call until the job ends, this process's first signal no longer ends it, but
    /// a second one does. A handler that the program sets, before or later, still runs. So an
    /// interpreter must first drop a handler that raises, as Python's for SIGINT does.
    ///
    /// ```
    /// # let job = rowferry::Job::init()?;
    /// for _ in 0..100 {
    ///     // One step of training.
    ///     if job.should_stop()? {
    ///         break;
    ///     }
    /// }
    /// // Save.
    /// job.finish()?;
    /// # Ok::<(), rowferry::Error>(())
    /// ```
    pub fn should_stop(&self) -> Result<bool> {
        self.state.monitor().check_running("`should_stop`")?;
        let start = || Arc::new(self.state.monitor().watch_signals());
        let watch = self.watch.lock().get_or_insert_with(start).clone();
        Ok(self.named("should_stop").agree_on_stop(&watch)?.is_some())
    }

    /// Ends this rank's part. Returns once all ranks have finished; until then, it still serves
    /// its shard of the tables.
    pub fn finish(self) -> Result<()> {
        self.leave()
    }

    pub(crate) fn leave(&self) -> Result<()> {
        self.show_plan();
        let left = self.state.monitor().check_running("the end of the job");
        let left = left.and_then(|()| self.flush()).and_then(|()| self.state.worker.leave());
        self.watch.lock().take();
        left
    }

    /// Ends the whole job at once. Every rank's calls then fail with `cause`.
    pub fn abort(self, cause: impl Display) {
        self.state.monitor().abort(&cause.to_string());
    }

    /// Has rank 0 print the plan, once, if the launcher asked for that. The first step does so too.
    pub fn show_plan(&self) {
        self.plan_shown.call_once(|| {
            if self.rank() == 0 && std::env::var_os(variables::SHOW_PLAN).is_some() {
                eprintln!("{}", self.plan());
            }
        });
    }
}

impl Deref for Job {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.group
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.state.monitor().is_forked() {
            // The sockets are the parent's, and the threads do not exist here.
            return std::mem::forget(self.state.clone());
        }
        // After `finish` or `abort` the job has ended, and this does nothing.
        self.state.monitor().abort(match std::thread::panicking() {
            true => "it panicked; see its output",
            false => "it stopped without calling `Job::finish`; see its output",
        });
        self.state.worker.release_servers();
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank(), self.size())
    }
}
