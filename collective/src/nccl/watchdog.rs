//! Aborts the communicator when NCCL reports an error, a collective is overdue, or the job ends.
//!
//! A collective that has lost a peer keeps its GPU busy for ever, and only an abort frees it.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::Builder;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rowferry_kernels::cuda::{Event, Stream, ignore_other_threads_captures};

use super::config::NcclConfig;
use super::library::{Communicator, Operation};
use crate::{CollectiveError, Result, Signature, WaitPolicy};

/// NCCL queues a group within this, unless it must connect to a peer first.
const USUAL_CALL: Duration = Duration::from_millis(2);
const PAUSE: Duration = Duration::from_micros(200);

/// A communicator, with a thread that watches it.
pub(super) struct WatchedCommunicator {
    communicator: Communicator,
    /// The collective that NCCL is queueing just now.
    issuing: Mutex<Option<(Signature, Instant)>>,
    /// The collectives that are queued and not yet done, oldest first.
    in_flight: Mutex<VecDeque<(Signature, Arc<Event>, Instant)>>,
    failure: OnceLock<CollectiveError>,
    wait_policy: WaitPolicy,
}

fn connect(config: &NcclConfig, stream: Stream, call: &Signature) -> Result<Communicator> {
    let &NcclConfig { id, rank, size, .. } = config;
    let communicator =
        Communicator::start(id, rank, size, stream).map_err(|why| failed(call, why))?;
    let deadline = config.wait_policy.deadline(call);
    while !communicator.is_ready().map_err(|why| failed(call, why))? {
        deadline.check(Vec::new)?;
        std::thread::sleep(PAUSE);
    }
    Ok(communicator)
}

fn failed(call: &Signature, why: impl std::fmt::Display) -> CollectiveError {
    CollectiveError::Transport(format!("{call}: {why}; NCCL_DEBUG=WARN shows more"))
}

impl WatchedCommunicator {
    /// Returns once all ranks have connected.
    pub(super) fn start(
        config: &NcclConfig,
        stream: Stream,
        call: &Signature,
    ) -> Result<Arc<Self>> {
        let watched = Arc::new(Self {
            communicator: connect(config, stream, call)?,
            issuing: Mutex::default(),
            in_flight: Mutex::default(),
            failure: OnceLock::new(),
            wait_policy: config.wait_policy.clone(),
        });
        let weak = Arc::downgrade(&watched);
        let fail = config.fail.clone();
        let thread = Builder::new().name("rf-nccl".to_owned());
        thread.spawn(move || watch(&weak, &*fail)).map_err(CollectiveError::no_thread)?;
        Ok(watched)
    }

    /// Returns once `operations` are on the stream.
    pub(super) fn issue(&self, call: &Signature, operations: &[Operation]) -> Result<()> {
        self.check()?;
        let start = Instant::now();
        *self.issuing.lock() = Some((*call, start));
        // If this takes too long, the watchdog aborts the communicator, which ends the loop.
        let outcome = self.communicator.issue(operations).and_then(|()| {
            while !self.communicator.is_ready()? {
                match start.elapsed() < USUAL_CALL {
                    true => std::thread::yield_now(),
                    false => std::thread::sleep(PAUSE),
                }
            }
            Ok(())
        });
        *self.issuing.lock() = None;
        self.check().and(outcome.map_err(|why| failed(call, why)))
    }

    pub(super) fn track(&self, call: &Signature, done: Arc<Event>) {
        self.in_flight.lock().push_back((*call, done, Instant::now()));
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    pub(super) fn abort(&self) {
        self.communicator.abort();
    }

    /// Waits for all collectives that are in flight.
    pub(super) fn drain(&self) -> Result<()> {
        let last = self.in_flight.lock().back().map(|(_, done, _)| done.clone());
        if let Some(done) = last {
            done.wait()?;
        }
        self.check()
    }

    fn inspect(&self) -> Result<()> {
        let mut in_flight = self.in_flight.lock();
        while let Some((_, done, _)) = in_flight.front()
            && done.has_happened()?
        {
            in_flight.pop_front();
        }
        let oldest = in_flight.front().map(|&(call, _, since)| (call, since));
        let Some((call, since)) = oldest.or(*self.issuing.lock()) else { return Ok(()) };
        drop(in_flight);
        if let Some(reason) = self.wait_policy.cancellation.failure() {
            return Err(CollectiveError::Interrupted { reason, call: call.to_string() });
        }
        self.communicator.is_ready().map_err(|why| failed(&call, why))?;
        if since.elapsed() < self.wait_policy.timeout {
            return Ok(());
        }
        Err(CollectiveError::Transport(format!(
            "{call}: all ranks made this call, but the GPUs did not finish it in {:.0?}; \
             NCCL_DEBUG=WARN shows more, or raise the timeout if they are only slow",
            self.wait_policy.timeout
        )))
    }
}

fn watch(watched: &Weak<WatchedCommunicator>, fail: &dyn Fn(&str)) {
    if let Err(error) = ignore_other_threads_captures() {
        fail(&error.to_string());
    }
    loop {
        std::thread::sleep(WaitPolicy::POLL);
        let Some(watched) = watched.upgrade() else { return };
        if let Err(error) = watched.inspect() {
            // The job ends first, so that nobody takes the aborted collective's output for a result.
            fail(&watched.failure.get_or_init(|| error).to_string());
            return watched.abort();
        }
    }
}
