//! A process's membership in a training job.

use std::fmt::{self, Display};
use std::ops::Deref;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

use parking_lot::Mutex;
use rowferry_pserver::Lookup;

use crate::bootstrap::variables;
use crate::core::Core;
use crate::stop::Watch;
use crate::{
    CheckpointsBuilder, Dense, Error, Group, JobBuilder, Optimizer, Place, Plan, Prefetch, Result,
    Step, Table, TableBuilder,
};

/// One rank of a training job. It dereferences to [`Group`], which has the collectives.
///
/// End it with [`finish`](Self::finish). Dropping it in any other way, as `?` or a panic does,
/// ends the whole job at once, so that no rank is left waiting.
pub struct Job {
    group: Group,
    pub(crate) core: Arc<Core>,
    plan_shown: Once,
    /// From the first `should_stop` to the end of the job.
    watch: Mutex<Option<Arc<Watch>>>,
}

impl Job {
    /// Joins the job that this process was started in. With no launcher, it is a job of one.
    pub fn init() -> Result<Self> {
        Self::builder().init()
    }

    /// Joins with options.
    pub fn builder() -> JobBuilder {
        JobBuilder::default()
    }

    pub(crate) fn new(core: Arc<Core>) -> Self {
        let group = Group::new(core.clone());
        Self { group, core, plan_shown: Once::new(), watch: Mutex::default() }
    }

    /// This rank's number among the ranks on its host, from 0.
    pub fn local_rank(&self) -> usize {
        self.core.identity.local_rank
    }

    /// This rank's GPU, or the CPU if it sees none. The ranks of a host take its GPUs in turn.
    pub fn place(&self) -> Place {
        self.core.identity.gpu.map_or(Place::Cpu, Place::Cuda)
    }

    /// How many compute threads this rank can run without taking cores from another.
    pub fn threads(&self) -> usize {
        self.core.identity.threads
    }

    /// The route of every variable declared so far.
    pub fn plan(&self) -> Plan {
        self.core.plan.lock().clone()
    }

    /// Declares a table whose rows have `width` values. Every rank must declare it alike.
    pub fn table(&self, name: &str, width: usize) -> TableBuilder<'_> {
        TableBuilder::new(&self.core, name, width)
    }

    /// Declares dense weights, which start as rank 0's `initial`. This is a collective call.
    pub fn dense(&self, name: &str, initial: &[f32], optimizer: Optimizer) -> Result<Dense> {
        Dense::new(self, name, initial, optimizer)
    }

    /// Opens a folder to save the job's state in, or to load it from.
    pub fn checkpoints(&self, folder: impl AsRef<Path>) -> CheckpointsBuilder<'_> {
        CheckpointsBuilder::new(self, folder.as_ref().to_owned())
    }

    /// Starts to fetch rows of several tables, in one call to each shard.
    pub fn prefetch(&self, lookups: &[(&Table, &[u64])]) -> Result<Vec<Prefetch>> {
        self.core.check_alive("a prefetch")?;
        let prepared = lookups.iter().map(|(table, ids)| table.prepare(&self.core, ids));
        let (lookups, prefetches) = prepared.collect::<Result<_>>()?;
        self.core.client.prefetch(lookups);
        Ok(prefetches)
    }

    /// Look-ups for the next round to carry.
    pub(crate) fn prepare(
        &self,
        lookups: &[(&Table, &[u64])],
    ) -> Result<(Vec<Lookup>, Vec<Prefetch>)> {
        let prepare = |(table, ids): &(&Table, &[u64])| {
            let (lookup, mut prefetch) = table.prepare(&self.core, ids)?;
            prefetch.ride();
            Ok((lookup, prefetch))
        };
        lookups.iter().map(prepare).collect()
    }

    /// Begins a step, in which this rank's gradients count with `weight`.
    ///
    /// The update uses Σ weight × gradient / Σ weight over the ranks. With mean gradients and the
    /// number of examples as the weight, that is the gradient of one process on the joined batch.
    /// A rank with no examples takes part with weight 0.
    pub fn step(&self, weight: f64) -> Result<Step<'_>> {
        self.core.check_alive("a step")?;
        self.core.check_no_rows_are_lost()?;
        if !(0.0..=f32::MAX.into()).contains(&weight) {
            return Err(Error::invalid(format!(
                "a step's weight is {weight}, but must be finite and not negative"
            )));
        }
        if self.core.is_in_step.swap(true, Relaxed) {
            return Err(self
                .core
                .fail(Error::invalid("a step began before the last one was committed")));
        }
        self.show_plan_once();
        Ok(Step::new(self, weight))
    }

    /// Waits until the servers have applied this rank's last committed step. Prefetches need no
    /// such wait: it is for timing, and for readers outside the job.
    pub fn flush(&self) -> Result<()> {
        self.core.settle()
    }

    /// Whether SIGINT or SIGTERM has reached the launcher or any rank. This is a collective call,
    /// so all ranks get the same answer. Ask after each step; then save, and finish the job.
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
        self.core.check_alive("`should_stop`")?;
        let start = || {
            let watch = Arc::new(Watch::start());
            self.core.member.say_stops_on_signal();
            watch
        };
        let watch = self.watch.lock().get_or_insert_with(start).clone();
        Ok(watch.agree(&self.named("should_stop"))?.is_some())
    }

    /// Ends this rank's part. Returns once all ranks have finished; until then, it still serves
    /// its shard of the tables.
    pub fn finish(self) -> Result<()> {
        self.leave()
    }

    pub(crate) fn leave(&self) -> Result<()> {
        self.show_plan_once();
        let left = self.core.leave();
        self.watch.lock().take();
        left
    }

    /// Ends the whole job at once. Every rank's calls then fail with `cause`.
    pub fn abort(self, cause: impl Display) {
        self.core.abort(&cause.to_string());
    }

    pub(crate) fn show_plan_once(&self) {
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
        if self.core.is_forked() {
            // The sockets are the parent's, and the threads do not exist here.
            return std::mem::forget(self.core.clone());
        }
        // After `finish` or `abort` the job has ended, and this does nothing.
        self.core.abort(match std::thread::panicking() {
            true => "it panicked; see its output",
            false => "it stopped without calling `Job::finish`; see its output",
        });
        self.core.release_servers();
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank(), self.size())
    }
}
