//! How long a rank waits for the others, and what ends the wait early.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{CollectiveError, Result, Signature};

/// Knows when waiting has become pointless, such as after a peer's death.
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
    /// The longest sleep between two looks at the cancellation.
    pub const POLL: Duration = Duration::from_millis(20);

    /// Starts the clock on one wait within `call`.
    pub fn deadline<'a>(&'a self, call: &'a Signature) -> Deadline<'a> {
        Deadline { wait_policy: self, call, start: Instant::now() }
    }
}

const SPIN: Duration = Duration::from_micros(5);
/// Waking a sleeper takes about 50 µs, and the rank that waits for that then falls asleep in turn.
const YIELD: Duration = Duration::from_micros(400);

/// How to pass the next moment of a wait.
pub(crate) enum Posture {
    Spin,
    /// Lets anything else run, the awaited rank included if it is queued on this core.
    Yield,
    Sleep,
}

/// One running wait.
pub struct Deadline<'a> {
    wait_policy: &'a WaitPolicy,
    call: &'a Signature,
    start: Instant,
}

impl Deadline<'_> {
    /// How long this wait has lasted.
    pub fn waited(&self) -> Duration {
        self.start.elapsed()
    }

    pub(crate) fn posture(&self) -> Posture {
        match self.waited() {
            waited if waited < SPIN && self.wait_policy.may_spin => Posture::Spin,
            waited if waited < YIELD => Posture::Yield,
            _ => Posture::Sleep,
        }
    }

    /// Fails if the wait must end. `missing` lists the ranks that are still awaited.
    pub fn check(&self, missing: impl FnOnce() -> Vec<usize>) -> Result<()> {
        crate::check_signals();
        if let Some(reason) = self.wait_policy.cancellation.interruption(self.call.sequence()) {
            return Err(CollectiveError::Interrupted { reason, call: self.call.to_string() });
        }
        let waited = self.waited();
        if waited < self.wait_policy.timeout {
            return Ok(());
        }
        Err(self.expired(missing()))
    }

    /// The error for a wait that took too long.
    pub fn expired(&self, missing: Vec<usize>) -> CollectiveError {
        let (call, sequence) = (self.call.to_string(), self.call.sequence());
        CollectiveError::Stalled { call, sequence, missing, waited: self.waited() }
    }
}
