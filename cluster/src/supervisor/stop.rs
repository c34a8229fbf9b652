//! Waits for an attempt's end. After a first SIGINT or SIGTERM, the ranks get the time to save.

use std::os::unix::process::ExitStatusExt;
use std::time::Instant;

use signal_hook::consts::SIGHUP;

use super::attempt::{Attempt, Failure, interrupted, lost_output};
use super::launch::{Output, Role};
use super::processes::POLL_INTERVAL;
use super::relay::log;
use super::signals::{Received, Signals};
use crate::stop_signals::DUPLICATE_WINDOW;

impl Attempt<'_> {
    /// Returns once the ranks have ended, or the job has failed.
    pub(super) fn watch(&mut self, signals: &mut Signals) -> Option<Failure> {
        loop {
            // A signal to the whole group arrives here before any process has died of it.
            self.processes.reap();
            if let Some(signal) = signals.take() {
                return self.stop(signal, signals);
            }
            if let Some(failure) = lost_output(&self.relays) {
                return Some(self.end_with(failure));
            }
            self.tend_servers();
            let failed = self.failed().next();
            if failed.is_some() || self.coordinator.status().cause.is_some() {
                return self.await_rescue(failed, signals).or_else(|| Some(self.diagnose(failed)));
            }
            if self.have_ranks_ended() {
                return None;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Passes `signal` on, and returns once the ranks have ended or must be ended.
    fn stop(&mut self, signal: Received, signals: &mut Signals) -> Option<Failure> {
        let Some(told) = self.pass_on(signal) else {
            return Some(self.end_with(interrupted(signal.number)));
        };
        let start = Instant::now();
        let timeout = self.launch.timeout();
        let mut has_logged = self.coordinator.status().stops_on_signal;
        if has_logged {
            log("stopping at the next step; a second signal ends the job at once");
        } else {
            self.stopped_by = Some(signal.number);
        }
        let mut failed;
        loop {
            self.processes.reap();
            self.tend_servers();
            // The coordinator may still hear from a rank whose wrapper script the signal has killed.
            let may_be_wrapper = |role: &Role| {
                matches!(*role, Role::Participant(rank) if told.get(rank) == Some(&true))
                    && self.status(*role).and_then(|status| status.signal()) == Some(signal.number)
            };
            failed = self.failed().find(|role| !may_be_wrapper(role));
            if let Some(role) = failed {
                // This wakes the ranks that wait. The others may still be saving by themselves.
                self.report(role);
            }
            let has_lost_a_wrapper = self.roles.iter().any(may_be_wrapper);
            if self.have_ranks_ended() && !(has_lost_a_wrapper && self.processes.has_orphans()) {
                break;
            }
            if let Some(second) = signals.take().filter(|_| start.elapsed() >= DUPLICATE_WINDOW) {
                return Some(self.end_with(interrupted(second.number)));
            }
            let seconds = timeout.as_secs_f64();
            if start.elapsed() > timeout {
                let mut failure = interrupted(signal.number);
                failure.message += &format!(
                    ", and the ranks had not ended {seconds} s later; raise --timeout if they \
                     need longer to save"
                );
                return Some(self.end_with(failure));
            }
            if !has_logged && start.elapsed() >= DUPLICATE_WINDOW {
                has_logged = true;
                log(format_args!(
                    "the ranks have the signal, and up to {seconds} s to end; a second signal \
                     ends the job at once"
                ));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        self.outcome_of_stop(signal.number, failed)
    }

    /// Says for each rank whether it got the signal through the coordinator, which reaches past
    /// wrappers, containers and `mpirun`. There is no answer if the ranks can make no use of it.
    fn pass_on(&mut self, signal: Received) -> Option<Vec<bool>> {
        let is_own_command = self.launch.output == Output::FirstRankDirect;
        if signal.number == SIGHUP || (is_own_command && !self.coordinator.status().stops_on_signal)
        {
            return None;
        }
        let reached = signal.is_from_terminal.then(|| rustix::process::getpgrp().as_raw_pid());
        let told = self.coordinator.request_stop(signal.number, reached);
        if self.roles[0] == Role::Mpirun {
            // A signal to `mpirun` would have it kill the ranks.
            return told.iter().all(|&is_told| is_told).then_some(told);
        }
        for rank in (0..told.len()).filter(|&rank| !told[rank] && !signal.is_from_terminal) {
            self.processes.signal_with_descendants(rank, signal.number);
        }
        Some(told)
    }

    /// What the job's end was, once the ranks have ended by themselves.
    fn outcome_of_stop(&mut self, signal: i32, failed: Option<Role>) -> Option<Failure> {
        let status = self.coordinator.status();
        if failed.is_none() && (status.is_released || !self.has_any_rank_joined()) {
            return None;
        }
        if status.stops_on_signal {
            return Some(Failure { may_restart: false, ..self.diagnose(failed) });
        }
        let mut failure = interrupted(signal);
        // That a rank has died of the signal needs no mention.
        if let Some(cause) = self.coordinator.status().cause.filter(|cause| cause.lost.is_none()) {
            failure.message += &format!("; {}", cause.message);
        }
        Some(failure)
    }
}
