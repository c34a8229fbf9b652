//! What follows a first SIGINT or SIGTERM: the ranks get it, and the time to save.

use std::os::unix::process::ExitStatusExt;
use std::time::Instant;

use rowferry::internal::SIGNAL_ECHO;
use signal_hook::consts::SIGHUP;

use super::family::TICK;
use super::signals::{Received, Signals};
use super::{Failure, Output, Role, Supervised, interrupted};
use crate::say;

impl Supervised<'_> {
    /// Passes `signal` on, and returns once the ranks have ended or must be ended.
    pub(super) fn stop(&mut self, signal: Received, signals: &mut Signals) -> Option<Failure> {
        let Some(told) = self.pass_on(signal) else {
            return Some(self.give_up(interrupted(signal.number)));
        };
        let (start, timeout) = (Instant::now(), self.launch.timeout());
        let mut has_spoken = self.hub.stops_on_signal();
        if has_spoken {
            say("stopping at the next step; a second signal ends the job at once");
        } else {
            self.stopped_by = Some(signal.number);
        }
        let mut failed;
        loop {
            self.family.reap();
            // The hub may still hear from a rank whose wrapper script the signal has killed.
            let may_be_wrapper = |role: &Role| {
                matches!(*role, Role::Member(rank) if told.get(rank) == Some(&true))
                    && self.status(*role).and_then(|status| status.signal()) == Some(signal.number)
            };
            failed = self.failed().find(|role| !may_be_wrapper(role));
            if let Some(role) = failed {
                // This wakes the ranks that wait. The others may still be saving by themselves.
                self.report(role);
            }
            let has_lost_a_wrapper = self.roles.iter().any(may_be_wrapper);
            if self.have_ranks_ended() && !(has_lost_a_wrapper && self.family.has_orphans()) {
                break;
            }
            if let Some(second) = signals.take().filter(|_| start.elapsed() >= SIGNAL_ECHO) {
                return Some(self.give_up(interrupted(second.number)));
            }
            let seconds = timeout.as_secs_f64();
            if start.elapsed() > timeout {
                let mut failure = interrupted(signal.number);
                failure.message += &format!(
                    ", and the ranks had not ended {seconds} s later; raise --timeout if they \
                     need longer to save"
                );
                return Some(self.give_up(failure));
            }
            if !has_spoken && start.elapsed() >= SIGNAL_ECHO {
                has_spoken = true;
                say(format_args!(
                    "the ranks have the signal, and up to {seconds} s to end; a second signal \
                     ends the job at once"
                ));
            }
            std::thread::sleep(TICK);
        }
        self.verdict(signal.number, failed)
    }

    /// Says for each rank whether it got the signal through the hub, which reaches past
    /// wrappers, containers and `mpirun`. There is no answer if the ranks can make no use of it.
    fn pass_on(&mut self, signal: Received) -> Option<Vec<bool>> {
        let is_own_command = self.launch.output == Output::FirstRankDirect;
        if signal.number == SIGHUP || (is_own_command && !self.hub.stops_on_signal()) {
            return None;
        }
        let reached = signal.is_from_terminal.then(|| rustix::process::getpgrp().as_raw_pid());
        let told = self.hub.request_stop(signal.number, reached);
        if self.roles[0] == Role::Mpirun {
            // A signal to `mpirun` would have it kill the ranks.
            return told.iter().all(|&is_told| is_told).then_some(told);
        }
        for rank in (0..told.len()).filter(|&rank| !told[rank] && !signal.is_from_terminal) {
            self.family.signal_with_descendants(rank, signal.number);
        }
        Some(told)
    }

    /// What the job's end was, once the ranks have ended by themselves.
    fn verdict(&mut self, signal: i32, failed: Option<Role>) -> Option<Failure> {
        if failed.is_none() && (self.hub.is_released() || !self.has_any_rank_joined()) {
            return None;
        }
        if self.hub.stops_on_signal() {
            return Some(Failure { may_restart: false, ..self.explain(failed) });
        }
        let mut failure = interrupted(signal);
        // That a rank has died of the signal is no news.
        if let Some(cause) = self.hub.cause().filter(|cause| cause.lost.is_none()) {
            failure.message += &format!("; {}", cause.message);
        }
        Some(failure)
    }
}
