//! How a rank's failure ends the job, and how the job's end reaches a rank that waits.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rowferry_collective::{CollectiveError, WaitPolicy};
use rowferry_pserver::PendingCall;
use rowferry_timeline as timeline;

use crate::control::{Participant, Progress, ToCoordinator, Waits};
use crate::error::{Error, ErrorKind, Result};
use crate::host::network;
use crate::stop_signals::{SignalWatch, first_signal};

/// A broken link is usually a symptom. This is how long the coordinator gets to name the cause.
const CAUSE_TIMEOUT: Duration = Duration::from_millis(500);

/// A rank's view of whether its job is running.
pub struct Monitor {
    pub(crate) participant: Arc<Participant>,
    rank: usize,
    process: u32,
}

impl Monitor {
    pub(crate) fn new(participant: Arc<Participant>, rank: usize) -> Self {
        Self { participant, rank, process: std::process::id() }
    }

    pub fn waits(&self) -> &Waits {
        &self.participant.waits
    }

    /// An address of this host that ranks on other hosts can reach.
    pub fn outward_address(&self) -> Result<IpAddr> {
        network::shard_address(self.participant.own_address()?)
    }

    /// Whether this process is only a fork of the rank, with none of its threads.
    pub fn is_forked(&self) -> bool {
        std::process::id() != self.process
    }

    pub fn check_is_not_forked(&self) -> Result<()> {
        if !self.is_forked() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "this process is a fork of rank {}, and no rank itself; use the job and its variables only in the parent",
            self.rank
        )))
    }

    /// Whether the job has finished or failed.
    pub fn has_ended(&self) -> bool {
        self.participant.failure.cause().is_some()
    }

    /// Whether the job has ended because a process has died or frozen.
    pub fn has_lost_a_peer(&self) -> bool {
        self.participant.failure.has_lost_a_peer.load(Relaxed)
    }

    /// Asks the launcher to wait for this rank, although the job has failed.
    pub fn announce_rescue(&self) {
        self.participant.send(&ToCoordinator::Rescuing);
    }

    /// Fails `call` if the job has ended.
    pub fn check_running(&self, call: &str) -> Result<()> {
        self.check_is_not_forked()?;
        match self.participant.failure.cause() {
            Some(cause) => Err(self.interrupted(cause, call)),
            None => Ok(()),
        }
    }

    /// The error for a `call` that the job's end has cut short. The coordinator is told of it too.
    fn interrupted(&self, cause: &str, call: &str) -> Error {
        let call = format!("rank {} was in {call}", self.rank);
        self.participant.send(&ToCoordinator::Interrupted(call.clone()));
        Error::new(self.participant.failure.kind(), format!("{cause}; {call}"))
    }

    /// Ends the job, unless this process is a fork.
    pub fn abort(&self, cause: &str) {
        if !self.is_forked() {
            // The launcher may end this process as soon as it hears.
            timeline::flush();
            self.participant.fail(cause);
        }
    }

    /// Ends the job because of `error`, and returns what the caller should see.
    pub fn fail(&self, error: Error) -> Error {
        self.abort(&error.to_string());
        error
    }

    /// Like `fail`, for a wait whose error may only follow from the job's end.
    fn fail_in(&self, call: &str, error: Error) -> Error {
        let cause = match error.kind() {
            ErrorKind::System => self.participant.await_cause(CAUSE_TIMEOUT),
            ErrorKind::Aborted => self.participant.failure.cause(),
            _ => None,
        };
        match cause {
            Some(cause) => self.interrupted(cause, call),
            None => self.fail(error),
        }
    }

    /// Like `fail`, and names the ranks that a stalled collective lacks.
    pub fn fail_collective(&self, mut error: CollectiveError) -> Error {
        let mut name = "a collective".to_owned();
        match &mut error {
            CollectiveError::Stalled { sequence, missing, .. } if missing.is_empty() => {
                *missing = self.participant.ranks_behind(*sequence);
            }
            CollectiveError::Interrupted { call, .. } => name = call.clone(),
            _ => {}
        }
        self.fail_in(&name, Error::from_collective(error))
    }

    /// Waits for the parameter servers. A refused request leaves the job running.
    pub fn wait<T>(&self, pending: &PendingCall<T>) -> Result<T> {
        self.wait_behind(u64::MAX, pending)
    }

    /// Like `wait`, for a call that the job cannot go on without.
    pub fn wait_or_fail<T>(&self, pending: &PendingCall<T>) -> Result<T> {
        self.wait(pending).map_err(|error| self.fail(error))
    }

    /// Like `wait`, for a call that was made when this rank had started at most so many `rounds`.
    pub fn wait_behind<T>(&self, rounds: u64, pending: &PendingCall<T>) -> Result<T> {
        self.check_is_not_forked()?;
        let need = Progress { collectives: 0, rounds: rounds.min(self.waits().started().rounds) };
        timeline::wait(pending.call(), || self.waits().during(need, || self.poll(pending)))
    }

    fn poll<T>(&self, pending: &PendingCall<T>) -> Result<T> {
        let call = pending.call();
        let mut outcome = pending.wait_eagerly(WaitPolicy::POLL);
        loop {
            match outcome.map(|result| result.map_err(Error::from_client)) {
                Some(Err(error)) if !error.is_recoverable() => {
                    let error = Error::new(error.kind(), format!("in {call}, {error}"));
                    return Err(self.fail_in(call, error));
                }
                Some(result) => return result,
                None => rowferry_collective::check_signals(),
            }
            let needed = Progress { collectives: 0, ..self.waits().started() };
            if let Some(why) = self.participant.failure.why_unreachable(needed) {
                return Err(self.fail_in(call, Error::aborted(why)));
            }
            outcome = pending.wait_for(WaitPolicy::POLL);
        }
    }

    /// Turns this process's first SIGINT or SIGTERM into a request to stop, and tells the launcher.
    pub fn watch_signals(&self) -> SignalWatch {
        let watch = SignalWatch::start();
        self.participant.send(&ToCoordinator::StopsOnSignal);
        watch
    }

    /// The signal that has reached the launcher or this rank, or 0.
    pub fn stop_signal(&self) -> i32 {
        first_signal().max(self.participant.failure.stop_signal.load(Relaxed))
    }

    /// The signal that has reached the launcher or any rank, if one has. `largest` finds that of all
    /// ranks' [`stop_signal`](Self::stop_signal).
    pub fn agree_on_stop(
        &self,
        watch: &SignalWatch,
        largest: impl FnOnce() -> Result<i32>,
    ) -> Result<Option<i32>> {
        watch.renew();
        let signal = largest()?;
        if signal == 0 {
            return Ok(None);
        }
        self.participant.send(&ToCoordinator::Stopping(signal));
        Ok(Some(signal))
    }
}
