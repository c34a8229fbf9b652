//! Aborts the communicator when NCCL reports an error, a collective is overdue, or the job ends.
//!
//! A collective that has lost a peer keeps its GPU busy for ever, and only an abort frees it.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rowferry_kernels::cuda::{Event, Stream};

use super::NcclSeat;
use super::library::{Communicator, Operation};
use crate::{CollectiveError, Patience, Result, Signature};

pub(super) struct Watched {
    /// Gone once it has been aborted.
    communicator: Mutex<Option<Communicator>>,
    /// The collectives that are queued and not yet done, oldest first.
    in_flight: Mutex<VecDeque<(Signature, Arc<Event>, Instant)>>,
    failure: OnceLock<CollectiveError>,
    patience: Patience,
}

impl Watched {
    /// Returns once all ranks have connected.
    pub(super) fn start(seat: &NcclSeat, stream: Stream, call: &Signature) -> Result<Arc<Self>> {
        let watched = Arc::new(Self {
            communicator: Mutex::new(Some(Communicator::start(
                seat.id, seat.rank, seat.size, stream,
            )?)),
            in_flight: Mutex::default(),
            failure: OnceLock::new(),
            patience: seat.patience.clone(),
        });
        watched.await_idle(call)?;
        let (weak, fail) = (Arc::downgrade(&watched), seat.fail.clone());
        let thread = std::thread::Builder::new().name("rf-nccl".to_owned());
        thread.spawn(move || watch(&weak, &*fail)).map_err(CollectiveError::no_thread)?;
        Ok(watched)
    }

    fn with<T>(&self, work: impl FnOnce(&Communicator) -> Result<T>) -> Result<T> {
        self.check()?;
        let aborted = || Err(CollectiveError::Transport("NCCL has been aborted".to_owned()));
        self.communicator.lock().as_ref().map_or_else(aborted, work)
    }

    fn await_idle(&self, call: &Signature) -> Result<()> {
        let deadline = self.patience.deadline(call);
        while !self.with(|communicator| Ok(communicator.is_idle()?))? {
            deadline.check(Vec::new)?;
            match deadline.waited() < Duration::from_millis(2) {
                true => std::thread::yield_now(),
                false => std::thread::sleep(Duration::from_micros(200)),
            }
        }
        Ok(())
    }

    /// Returns once `operations` are on the stream.
    pub(super) fn issue(&self, call: &Signature, operations: &[Operation]) -> Result<()> {
        self.with(|communicator| Ok(communicator.issue(operations)?))?;
        self.await_idle(call)
    }

    pub(super) fn expect(&self, call: &Signature, done: Arc<Event>) {
        self.in_flight.lock().push_back((*call, done, Instant::now()));
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn abort(&self) {
        let communicator = self.communicator.lock().take();
        drop(communicator);
    }

    /// Waits for all collectives that are in flight.
    pub(super) fn drain(&self) -> Result<()> {
        let last = self.in_flight.lock().back().map(|(_, done, _)| done.clone());
        last.map_or(Ok(()), |done| done.wait())?;
        self.check()
    }

    fn inspect(&self) -> Result<()> {
        let mut in_flight = self.in_flight.lock();
        while in_flight.front().map(|(_, done, _)| done.has_happened()).transpose()? == Some(true) {
            in_flight.pop_front();
        }
        let Some(&(call, _, since)) = in_flight.front() else { return Ok(()) };
        drop(in_flight);
        if let Some(reason) = self.patience.vigil.failure() {
            return Err(CollectiveError::Interrupted { reason, call: call.to_string() });
        }
        let state = self.with(|communicator| Ok(communicator.is_idle()?));
        state.map_err(|why| {
            CollectiveError::Transport(format!("{call}: {why}; NCCL_DEBUG=WARN shows more"))
        })?;
        if since.elapsed() < self.patience.timeout {
            return Ok(());
        }
        Err(CollectiveError::Transport(format!(
            "{call}: all ranks made this call, but the GPUs did not finish it in {:.0?}; \
             NCCL_DEBUG=WARN shows more, or raise the timeout if they are only slow",
            self.patience.timeout
        )))
    }
}

fn watch(watched: &Weak<Watched>, fail: &dyn Fn(&str)) {
    loop {
        std::thread::sleep(Patience::POLL);
        let Some(watched) = watched.upgrade() else { return };
        if let Err(error) = watched.inspect() {
            // The job ends first, so that nobody takes the aborted collective's output for a result.
            fail(&watched.failure.get_or_init(|| error).to_string());
            return watched.abort();
        }
    }
}
