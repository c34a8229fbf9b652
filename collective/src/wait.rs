//! How long a rank waits for the others, and what ends the wait early.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{CollectiveError, Result, Signature};

/// Ends waits that have become pointless, such as after a peer's death.
pub trait Cancellation: Send + Sync {
    /// The reason to stop waiting for the collective with this sequence number, if there is one.
    fn interruption(&self, sequence: u64) -> Option<String>;

    /// Why the whole job has ended, if it has.
    fn failure(&self) -> Option<String>;

    /// This rank has reached that collective. Others may ask, when they wait too long for it.
    fn note_reached(&self, sequence: u64);
}

/// The rules for every wait of one communicator.
#[derive(Clone)]
pub struct WaitPolicy {
    /// The longest wait for a peer that is alive.
    pub timeout: Duration,
    /// Whether each rank has a core of its own, so that a short spin delays nobody.
    pub may_spin: bool,
    /// Asked at least every [`WaitPolicy::POLL`] while waiting.
    pub cancellation: Arc<dyn Cancellation>,
}

impl WaitPolicy {
    /// The longest sleep before a wait checks whether it is cancelled.
    pub const POLL: Duration = Duration::from_millis(20);

    /// Starts the clock on one wait within `call`.
    pub fn deadline<'a>(&'a self, call: &'a Signature) -> Deadline<'a> {
        Deadline { policy: self, call, start: Instant::now() }
    }
}

const SPIN: Duration = Duration::from_micros(5);
/// Waking a sleeper takes about 50 µs, and the rank that waits for that then falls asleep in turn.
const YIELD: Duration = Duration::from_micros(400);

/// What a wait does before it looks again.
pub(crate) enum Backoff {
    Spin,
    /// Lets anything else run, the awaited rank included if it is queued on this core.
    Yield,
    Sleep,
}

/// One running wait.
pub struct Deadline<'a> {
    policy: &'a WaitPolicy,
    call: &'a Signature,
    start: Instant,
}

impl Deadline<'_> {
    /// How long this wait has lasted.
    pub fn waited(&self) -> Duration {
        self.start.elapsed()
    }

    pub(crate) fn backoff(&self) -> Backoff {
        match self.waited() {
            waited if waited < SPIN && self.policy.may_spin => Backoff::Spin,
            waited if waited < YIELD => Backoff::Yield,
            _ => Backoff::Sleep,
        }
    }

    /// Fails if the wait must end. `missing` lists the ranks that are still awaited.
    pub fn check(&self, missing: impl FnOnce() -> Vec<usize>) -> Result<()> {
        crate::check_signals();
        if let Some(reason) = self.policy.cancellation.interruption(self.call.sequence()) {
            return Err(CollectiveError::Interrupted { reason, call: self.call.to_string() });
        }
        if self.waited() < self.policy.timeout {
            return Ok(());
        }
        Err(self.expired(missing()))
    }

    /// The error for a wait that took too long.
    pub fn expired(&self, missing: Vec<usize>) -> CollectiveError {
        let call = self.call.to_string();
        CollectiveError::Stalled {
            call,
            sequence: self.call.sequence(),
            missing,
            waited: self.waited(),
        }
    }
}
