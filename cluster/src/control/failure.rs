//! Whether the job has failed or lost a rank, which cancels every wait.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rowferry_collective::Cancellation;

use super::deadlock::Progress;
use crate::error::ErrorKind;

#[derive(Default)]
pub(crate) struct FailureState {
    /// With the kind of error that a call gets for it.
    cause: OnceLock<(String, ErrorKind)>,
    /// The rank that has left earliest, and how far it had got.
    pub(super) departure: Mutex<Option<(usize, Progress)>>,
    /// The last collective that this rank has reached. Heartbeats tell the coordinator.
    pub(super) reached: AtomicU64,
    /// Whether the job has ended because a process has died or frozen.
    pub has_lost_a_peer: AtomicBool,
    /// The signal that the launcher got, or 0.
    pub stop_signal: AtomicI32,
}

impl FailureState {
    /// Ends every wait, now and later. The first cause stands.
    pub(super) fn set(&self, kind: ErrorKind, cause: String) {
        self.cause.get_or_init(|| (cause, kind));
    }

    /// The kind of error for a call that the end of the job cuts short.
    pub(crate) fn kind(&self) -> ErrorKind {
        self.cause.get().map_or(ErrorKind::Aborted, |&(_, kind)| kind)
    }

    /// Why the job has ended, if it has.
    pub(crate) fn cause(&self) -> Option<&str> {
        self.cause.get().map(|(cause, _)| cause.as_str())
    }

    /// Why the job can never get as far as `needed`, if it cannot.
    pub(crate) fn why_unreachable(&self, needed: Progress) -> Option<String> {
        if let Some(cause) = self.cause() {
            return Some(cause.to_owned());
        }
        let (rank, done) = (*self.departure.lock())?;
        let (what, done, needed) = if done.rounds < needed.rounds {
            ("row update", done.rounds, needed.rounds)
        } else {
            ("collective", done.collectives, needed.collectives)
        };
        (done < needed).then(|| {
            format!(
                "rank {rank} finished after {done} {what}s, but {what} {needed} needs it; all ranks \
                 must take the same number of steps, with weight 0 where they have no examples, \
                 and all must save, load and change weights"
            )
        })
    }
}

impl Cancellation for FailureState {
    fn interruption(&self, sequence: u64) -> Option<String> {
        self.why_unreachable(Progress { collectives: sequence, rounds: 0 })
    }

    fn failure(&self) -> Option<String> {
        self.cause().map(str::to_owned)
    }

    fn note_reached(&self, sequence: u64) {
        self.reached.store(sequence, Relaxed);
    }
}
