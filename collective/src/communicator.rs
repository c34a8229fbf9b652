//! One order for all of a rank's collectives, whether they block or run in the background.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rowferry_timeline as timeline;

use crate::{Backend, Cancellation, CollectiveError, Collectives, Result, WaitPolicy};

type Task = Box<dyn FnOnce() + Send>;

/// Runs collectives in the order in which they were asked for.
///
/// Waits here need no deadline of their own: they wait for earlier calls, which all have one.
pub struct Communicator {
    sequencer: Arc<Sequencer>,
    started: AtomicU64,
    background: Mutex<Option<mpsc::Sender<Task>>>,
}

/// Hands the backend to one call at a time, by sequence number.
struct Sequencer {
    rank: usize,
    size: usize,
    cancellation: Arc<dyn Cancellation>,
    state: Mutex<State>,
    advanced: Condvar,
}

struct State {
    backend: Box<dyn Backend>,
    finished: u64,
    failure: Option<CollectiveError>,
}

impl Sequencer {
    /// Locks the state when the number of finished calls `is_enough`.
    fn wait_until(&self, is_enough: impl Fn(u64) -> bool) -> MutexGuard<'_, State> {
        loop {
            if let Some(mut state) = self.state.try_lock_for(WaitPolicy::POLL) {
                self.advanced.wait_while_for(
                    &mut state,
                    |state| !is_enough(state.finished),
                    WaitPolicy::POLL,
                );
                if is_enough(state.finished) {
                    return state;
                }
            }
            crate::check_signals();
        }
    }

    /// A panic in `call` fails all later calls, and is then returned as the outer error.
    fn run<T>(
        &self,
        sequence: u64,
        call: impl FnOnce(Collectives<'_>) -> Result<T>,
    ) -> thread::Result<Result<T>> {
        let mut state = self.wait_until(|finished| finished + 1 == sequence);
        self.cancellation.note_reached(sequence);
        // The backend is not used again after a panic.
        let outcome = catch_unwind(AssertUnwindSafe(|| match state.failure.clone() {
            Some(failure) => Err(failure),
            None => call(Collectives::new(state.backend.as_mut(), self.rank, self.size, sequence)),
        }));
        match &outcome {
            Ok(Ok(_)) => {}
            Ok(Err(failure)) => state.failure = Some(failure.clone()),
            Err(panic) => state.failure = Some(CollectiveError::panicked(&**panic)),
        }
        state.finished = sequence;
        self.advanced.notify_all();
        outcome
    }
}

fn start_background() -> Result<mpsc::Sender<Task>> {
    let (background, tasks) = mpsc::channel::<Task>();
    let thread = thread::Builder::new().name("rf-collective".to_owned());
    // A result that nobody waits for is dropped here, and even that may panic.
    let run = move || {
        for task in tasks {
            drop(catch_unwind(AssertUnwindSafe(task)));
        }
    };
    thread.spawn(run).map_err(CollectiveError::no_thread)?;
    Ok(background)
}

impl Communicator {
    /// A communicator for `rank` of `size`, with a thread for its background calls.
    pub fn new(
        backend: Box<dyn Backend>,
        rank: usize,
        size: usize,
        cancellation: Arc<dyn Cancellation>,
    ) -> Result<Self> {
        let background =
            if backend.runs_on_any_thread() { Some(start_background()?) } else { None };
        let state = Mutex::new(State { backend, finished: 0, failure: None });
        Ok(Self {
            sequencer: Arc::new(Sequencer {
                rank,
                size,
                cancellation,
                state,
                advanced: Condvar::new(),
            }),
            started: AtomicU64::new(0),
            background: Mutex::new(background),
        })
    }

    fn next_sequence(&self) -> u64 {
        self.started.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Makes one collective call on this thread, after all that were started before it.
    pub fn run<T>(&self, call: impl FnOnce(Collectives<'_>) -> Result<T>) -> Result<T> {
        timeline::wait("a collective", || self.sequencer.run(self.next_sequence(), call))
            .unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Starts one collective call in the background. It runs even if the handle is dropped.
    pub fn start<T: Send + 'static>(
        &self,
        call: impl FnOnce(Collectives<'_>) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (done, result) = mpsc::sync_channel(1);
        // Held while the sequence number is taken, so that the queue is in that order.
        let background = self.background.lock();
        let sequence = self.next_sequence();
        let sequencer = self.sequencer.clone();
        let task = move || {
            let outcome = sequencer.run(sequence, call);
            let outcome = outcome.unwrap_or_else(|panic| Err(CollectiveError::panicked(&*panic)));
            drop(done.send(outcome));
        };
        match &*background {
            // A failed send shows as a closed channel in `wait`.
            Some(background) => drop(background.send(Box::new(task))),
            None => timeline::wait("a collective", task),
        }
        Pending(result)
    }

    /// Waits for every call started so far, and returns how many there were.
    pub fn drain(&self) -> Result<u64> {
        let started = self.started.load(Ordering::Relaxed);
        let mut state = self.sequencer.wait_until(|finished| finished >= started);
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        state.backend.drain()?;
        Ok(started)
    }

    /// Ends the backend. Call it only once all ranks have finished.
    pub fn leave(&self) -> Result<()> {
        let mut state = self.sequencer.state.lock();
        state.failure = Some(CollectiveError::Interrupted {
            reason: "the job has finished".to_owned(),
            call: "a collective".to_owned(),
        });
        state.backend.leave()
    }
}

/// A collective that is running in the background.
#[must_use = "only `wait` tells whether the collective succeeded"]
pub struct Pending<T>(mpsc::Receiver<Result<T>>);

impl<T> Pending<T> {
    /// Waits for the result.
    pub fn wait(self) -> Result<T> {
        let lost = |_| CollectiveError::transport("the collective thread has stopped");
        timeline::wait("a collective", || crate::receive(&self.0, Duration::MAX)).map_err(lost)?
    }
}
