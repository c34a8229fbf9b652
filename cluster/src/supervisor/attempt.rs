//! One start of a job's processes, and what ended it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level::signal_name;

use super::launch::{Launch, Output, Role, Start};
use super::processes::Processes;
use super::relay::{Relays, log};
use super::replicas::Replaceable;
use crate::control::{Cause, Coordinator};
use crate::error::{Error, Result};

/// The exit status by which a rank says that starting it again would not help.
pub const DO_NOT_RESTART: u8 = 2;

/// How long processes get to end by themselves, and to print why, once the job is over.
pub(super) const EXIT_GRACE: Duration = Duration::from_secs(2);

/// If they take longer than this, the cause is printed at once.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(500);

const MPIRUN_FAILED: &str = "mpirun failed";

/// The final error message of a job, and the status that the launcher exits with.
pub(super) struct Failure {
    pub message: String,
    pub status: u8,
    pub may_restart: bool,
    pub has_lost_a_worker: bool,
}

pub(super) fn interrupted(signal: i32) -> Failure {
    let message = format!("interrupted by {}", signal_name(signal).unwrap_or("a signal"));
    Failure { message, status: 128 + signal as u8, may_restart: false, has_lost_a_worker: false }
}

pub(super) fn lost_output(relays: &Relays) -> Option<Failure> {
    let message = format!("cannot write the job's output: {}", relays.failure()?);
    Some(Failure { message, status: 1, may_restart: false, has_lost_a_worker: false })
}

pub(super) struct Attempt<'a> {
    pub launch: &'a Launch,
    /// The signal that was left to the program's own handlers.
    pub stopped_by: Option<i32>,
    pub processes: Processes,
    /// For each of the processes. Servers come last.
    pub roles: Vec<Role>,
    pub relays: Relays,
    pub coordinator: Coordinator,
    pub replaceable: Vec<Replaceable>,
    start: Start,
}

impl<'a> Attempt<'a> {
    pub(super) fn start(launch: &'a Launch, start: Start) -> Result<Self> {
        let mpirun = launch.mpirun()?;
        let mut attempt = Self {
            launch,
            stopped_by: None,
            coordinator: Coordinator::on_loopback(launch.participants())?,
            replaceable: Replaceable::listen(launch.size.servers - launch.participants().servers)?,
            start,
            processes: Processes::new().map_err(Error::cannot("supervise processes"))?,
            roles: Vec::new(),
            relays: Relays::default(),
        };
        if let Some(mpirun) = mpirun {
            attempt.spawn(&launch.through(&mpirun), Role::Mpirun)?;
        } else {
            for rank in 0..launch.size.workers {
                attempt.spawn(&launch.program, Role::Participant(rank))?;
            }
        }
        for server in 0..launch.participants().servers {
            let role = Role::Participant(launch.size.workers + server);
            attempt.spawn(&launch.rowferry_with(&["shard"]), role)?;
        }
        for server in 0..attempt.replaceable.len() {
            attempt.start_server(server)?;
        }
        Ok(attempt)
    }

    pub(super) fn spawn(&mut self, words: &[OsString], role: Role) -> Result<()> {
        let mut command = self.launch.command(words, role, self.start, &self.coordinator)?;
        self.pass_servers(&mut command, role)?;
        let child = self.processes.spawn(&mut command);
        let Child { stdout, stderr, .. } =
            child.map_err(Error::cannot(format!("start {:?}", words[0])))?;
        self.roles.push(role);
        let (participant, stdout, stderr) = match (role, stdout, stderr) {
            (Role::Participant(participant), Some(out), Some(err)) => (participant, out, err),
            (Role::Replaceable(it), Some(out), Some(err)) => {
                (self.launch.size.workers + it, out, err)
            }
            _ => return Ok(()),
        };
        let size = self.launch.size;
        let is_rank = participant < size.workers;
        let label = if is_rank { participant.to_string() } else { size.name(participant) };
        let relayed = self.relays.add(stdout, &label, io::stdout());
        let relayed = relayed.and_then(|()| self.relays.add(stderr, &label, io::stderr()));
        relayed.map_err(Error::cannot("start a thread"))
    }

    pub(super) fn status(&self, role: Role) -> Option<ExitStatus> {
        let is_replaceable = matches!(role, Role::Replaceable(_));
        self.processes.status(self.roles.iter().position(|&it| it == role && !is_replaceable)?)
    }

    pub(super) fn have_ranks_ended(&self) -> bool {
        self.processes.have_ended(if self.roles[0] == Role::Mpirun {
            1
        } else {
            self.launch.size.workers
        })
    }

    pub(super) fn end_with(&self, failure: Failure) -> Failure {
        self.coordinator.fail(failure.message.clone());
        failure
    }

    /// The processes that have ended badly, and ranks that ended without joining those that wait.
    pub(super) fn failed(&self) -> impl Iterator<Item = Role> {
        let has_failed = |role: Role, status: ExitStatus| match role {
            Role::Replaceable(_) => false,
            _ if !status.success() => true,
            Role::Participant(rank) => {
                !self.coordinator.has_joined(rank) && self.has_any_rank_joined()
            }
            Role::Mpirun => false,
        };
        let ended = self.processes.ended().map(|(process, status)| (self.roles[process], status));
        ended.filter(move |&(role, status)| has_failed(role, status)).map(|(role, _)| role)
    }

    pub(super) fn has_any_rank_joined(&self) -> bool {
        (0..self.launch.size.workers).any(|rank| self.coordinator.has_joined(rank))
    }

    /// Ends the job because of this process, unless it has ended already.
    pub(super) fn report(&self, failed: Role) {
        match failed {
            Role::Participant(participant) => self.coordinator.lose(participant),
            Role::Mpirun => self.coordinator.fail(MPIRUN_FAILED.to_owned()),
            Role::Replaceable(_) => {}
        }
    }

    pub(super) fn diagnose(&mut self, failed: Option<Role>) -> Failure {
        if let Some(role) = failed {
            self.report(role);
        }
        let fallback = match failed {
            Some(Role::Participant(participant)) => {
                format!("{} failed after the job had finished", self.launch.size.name(participant))
            }
            Some(Role::Mpirun) => MPIRUN_FAILED.to_owned(),
            Some(Role::Replaceable(_)) | None => "the ranks ended before the job did".to_owned(),
        };
        self.end_servers();
        self.processes.wait_for_all(ANNOUNCE_AFTER);
        let are_slow = !self.processes.have_ended(usize::MAX);
        // The ranks of rowferry's own commands end soon unless one is lost, so the final error will do.
        let may_hang =
            |cause: &Cause| cause.lost.is_some() || self.launch.output == Output::Prefixed;
        if are_slow && let Some(cause) = self.coordinator.status().cause.filter(may_hang) {
            log(format_args!("ending the job: {}", cause.message));
        }
        self.processes.wait_for_all(EXIT_GRACE - ANNOUNCE_AFTER);
        let (lost, mut message, interrupted_call) = match self.coordinator.status().cause {
            Some(Cause { lost, message, interrupted_call }) => {
                (lost.map(Role::Participant), message, interrupted_call.filter(|_| lost.is_some()))
            }
            None => (failed, fallback, None),
        };
        let status = lost.and_then(|role| self.status(role));
        if let Some(status) = status {
            message += &format!(" ({status})");
        }
        if let Some(call) = interrupted_call {
            message += &format!("; {call}");
        }
        let is_final = |status: ExitStatus| {
            status.code() == Some(DO_NOT_RESTART.into())
                || matches!(status.signal(), Some(SIGINT | SIGTERM))
        };
        let may_restart = self.coordinator.status().stopped_by.is_none()
            && !self.roles.iter().filter_map(|&role| self.status(role)).any(is_final);
        // The ranks that it has aborted may well exit before the one that found the fault.
        let mut statuses = self.roles.iter().filter_map(|&role| self.status(role));
        let refusal = statuses.find(|status| status.code() == Some(DO_NOT_RESTART.into()));
        let status = status.or(refusal).or(failed.and_then(|role| self.status(role)));
        let code = status.and_then(|status| status.code());
        let has_lost_a_worker =
            matches!(lost, Some(Role::Participant(it)) if it < self.launch.size.workers);
        Failure {
            message,
            status: code.map_or(1, |code| code.max(1) as u8),
            may_restart,
            has_lost_a_worker,
        }
    }
}
