//! The public collectives.

use std::fmt;
use std::ops::DerefMut;
use std::sync::Arc;

use rowferry_cluster::{Progress, SignalWatch};
use rowferry_collective::{self as collective, Collectives};

use super::state::JobState;
use crate::{Buffer, Number, ReduceOp, Result, Variable};

/// All ranks of a job, as the party to collective calls.
///
/// Every rank must make the same calls in the same order. A difference in kind, length, type,
/// operation, root or name is an error that names both sides, and it ends the job.
///
/// Each `start_` form takes its data, runs in the background, and gives the result back through
/// [`Pending::wait`]. Calls run in the order in which they were made, blocking or not.
///
/// ```
/// use rowferry::ReduceOp;
///
/// # let job = rowferry::Job::init()?;
/// let summing = job.named("counts").start_allreduce(vec![1i64, 10], ReduceOp::Sum);
/// let ranks = job.allgather(&[job.rank() as i32])?;
/// assert_eq!(ranks[0], [0]);
/// assert_eq!(summing.wait()?[0], job.size() as i64);
/// # job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Group {
    pub(crate) state: Arc<JobState>,
    pub(super) name: Arc<str>,
}

/// A collective that is running in the background.
#[must_use = "only `wait` tells whether the collective succeeded"]
pub struct Pending<T> {
    state: Arc<JobState>,
    call: collective::Pending<T>,
    need: Progress,
}

impl<T> Pending<T> {
    /// Waits for the result.
    pub fn wait(self) -> Result<T> {
        self.state.monitor().check_is_not_forked()?;
        let result = self.state.monitor().waits().during(self.need, || self.call.wait());
        result.map_err(|error| self.state.monitor().fail_collective(error))
    }
}

impl Group {
    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.state.worker.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.state.worker.size
    }

    /// The same group, whose calls carry `name`. Names catch ranks that make look-alike calls in
    /// different orders.
    pub fn named(&self, name: &str) -> Self {
        Self { state: self.state.clone(), name: name.into() }
    }

    pub(crate) fn run<T>(
        &self,
        call: impl FnOnce(Collectives<'_>) -> collective::Result<T>,
    ) -> Result<T> {
        self.state.monitor().check_running("a collective")?;
        let waits = self.state.monitor().waits();
        let run = || self.state.worker.communicator.run(|ops| call(ops.named(&self.name)));
        let result = waits.during(waits.start_collective(), run);
        result.map_err(|error| self.state.monitor().fail_collective(error))
    }

    pub(crate) fn start<T: Send + 'static>(
        &self,
        call: impl FnOnce(Collectives<'_>) -> collective::Result<T> + Send + 'static,
    ) -> Pending<T> {
        let name = self.name.clone();
        let monitor = self.state.monitor();
        // A fork may have inherited the lock while it was held. It fails in `wait`.
        let need = (!monitor.is_forked()).then(|| monitor.waits().start_collective());
        let call = self.state.worker.communicator.start(move |ops| call(ops.named(&name)));
        Pending { state: self.state.clone(), call, need: need.unwrap_or_default() }
    }

    /// The signal that has reached the launcher or any rank, if one has.
    pub(crate) fn agree_on_stop(&self, watch: &SignalWatch) -> Result<Option<i32>> {
        let monitor = self.state.monitor();
        monitor.check_running("a collective")?;
        monitor.agree_on_stop(watch, || {
            if let Some(carried) = self.state.carried_signal.lock().take() {
                return Ok(carried);
            }
            let mut signal = [monitor.stop_signal()];
            self.allreduce(&mut signal, ReduceOp::Max)?;
            Ok(signal[0])
        })
    }

    /// Allocates `len` zeros that allreduce can work on without copying. A collective call.
    pub fn buffer<T: Number>(&self, len: usize) -> Result<Buffer<T>> {
        self.run(|ops| ops.allocate(len))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(|ops| ops.barrier())
    }

    /// Replaces `data` with `op` over all ranks' data. All ranks get the same bits.
    pub fn allreduce<T: Number>(&self, data: &mut [T], op: ReduceOp) -> Result<()> {
        self.run(|ops| ops.allreduce(data, op))
    }

    /// Replaces `data` with that of rank `root`.
    pub fn broadcast<T: Number>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.run(|ops| ops.broadcast(data, root))
    }

    /// Returns every rank's data, in rank order. The lengths may differ.
    pub fn allgather<T: Number>(&self, data: &[T]) -> Result<Vec<Vec<T>>> {
        self.run(|ops| ops.allgather(data))
    }

    /// Returns every rank's variable, in rank order. Kinds, types and shapes may differ.
    pub fn allgather_variables(&self, variable: Variable) -> Result<Vec<Variable>> {
        self.run(|ops| ops.allgather_variables(variable))
    }

    /// Cuts `op` over all ranks' data into equal parts, one for each rank, and returns this rank's.
    pub fn reduce_scatter<T: Number>(&self, data: &[T], op: ReduceOp) -> Result<Vec<T>> {
        self.run(|ops| ops.reduce_scatter(data, op))
    }

    /// Cuts `data` into equal parts and sends the `r`-th to rank `r`. Returns the parts received,
    /// in rank order.
    pub fn all_to_all<T: Number>(&self, data: &[T]) -> Result<Vec<T>> {
        self.run(|ops| ops.all_to_all(data))
    }

    /// [`barrier`](Self::barrier), in the background.
    pub fn start_barrier(&self) -> Pending<()> {
        self.start(|ops| ops.barrier())
    }

    /// [`allreduce`](Self::allreduce), in the background, on a `Vec` or a [`Buffer`].
    pub fn start_allreduce<T: Number, D>(&self, mut data: D, op: ReduceOp) -> Pending<D>
    where
        D: DerefMut<Target = [T]> + Send + 'static,
    {
        self.start(move |ops| ops.allreduce(&mut data, op).map(|()| data))
    }

    /// [`broadcast`](Self::broadcast), in the background, on a `Vec` or a [`Buffer`].
    pub fn start_broadcast<T: Number, D>(&self, mut data: D, root: usize) -> Pending<D>
    where
        D: DerefMut<Target = [T]> + Send + 'static,
    {
        self.start(move |ops| ops.broadcast(&mut data, root).map(|()| data))
    }

    /// [`allgather`](Self::allgather), in the background.
    pub fn start_allgather<T: Number>(&self, data: Vec<T>) -> Pending<Vec<Vec<T>>> {
        self.start(move |ops| ops.allgather(&data))
    }

    /// [`allgather_variables`](Self::allgather_variables), in the background.
    pub fn start_allgather_variables(&self, variable: Variable) -> Pending<Vec<Variable>> {
        self.start(move |ops| ops.allgather_variables(variable))
    }

    /// [`reduce_scatter`](Self::reduce_scatter), in the background.
    pub fn start_reduce_scatter<T: Number>(&self, data: Vec<T>, op: ReduceOp) -> Pending<Vec<T>> {
        self.start(move |ops| ops.reduce_scatter(&data, op))
    }

    /// [`all_to_all`](Self::all_to_all), in the background.
    pub fn start_all_to_all<T: Number>(&self, data: Vec<T>) -> Pending<Vec<T>> {
        self.start(move |ops| ops.all_to_all(&data))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {}, named {:?})", self.rank(), self.size(), self.name)
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pending(..)")
    }
}
