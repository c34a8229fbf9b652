//! Starts a job's processes, holds its hub, and makes sure that they all end together.

mod family;
mod relay;

use std::ffi::OsString;
use std::io;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::Scope;
use std::time::Duration;

use anyhow::{Context, Result};
use family::{Family, TICK};
use relay::relay;
use rowferry::internal::{Cause, Hub, Seating, variables};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use crate::arguments::JobFlags;
use crate::{Invocation, say};

/// How long processes get to end by themselves, and to print why, once the job is over.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Where the ranks' output goes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Output {
    /// Every line gets its rank's number.
    Prefixed,
    /// Rank 0 speaks for the job and has the terminal to itself. The others are prefixed.
    FirstRankDirect,
}

pub(crate) struct Launch<'a> {
    pub job: &'a JobFlags,
    /// What each rank runs.
    pub program: Vec<OsString>,
    pub output: Output,
}

/// What a failed job says, and the status that the launcher exits with.
struct Failure {
    message: String,
    status: u8,
}

/// Runs a job to its end, and returns the launcher's exit status.
pub(crate) fn run(launch: &Launch<'_>, invocation: &Invocation) -> Result<u8> {
    let seating = Seating {
        workers: launch.job.workers.unwrap_or(1),
        servers: launch.job.servers.unwrap_or(0),
    };
    let hub = Hub::on_loopback(seating)?;
    let mut signals =
        Signals::new([SIGINT, SIGTERM, SIGHUP]).context("cannot watch for signals")?;
    // The scope outlives the family, so all output is out before the last words.
    let failure = std::thread::scope(|scope| -> Result<_> {
        let family = Family::new().context("cannot supervise processes")?;
        let mut job = Supervised { seating, hub: &hub, family };
        for member in 0..seating.workers + seating.servers {
            job.start(member, launch, invocation, scope)?;
        }
        Ok(job.watch(&mut signals))
    })?;
    Ok(failure.map_or(0, |Failure { message, status }| {
        say(format_args!("error: {message}"));
        status
    }))
}

struct Supervised<'a> {
    seating: Seating,
    hub: &'a Hub,
    family: Family,
}

impl Supervised<'_> {
    fn start<'scope>(
        &mut self,
        member: usize,
        launch: &Launch<'_>,
        invocation: &Invocation,
        scope: &'scope Scope<'scope, '_>,
    ) -> Result<()> {
        let is_worker = member < self.seating.workers;
        let words = if is_worker { launch.program.clone() } else { invocation.with(["shard"]) };
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .env(variables::LAUNCHER, self.hub.address().to_string())
            .env(variables::TOKEN, self.hub.token())
            .env(variables::RANK, member.to_string())
            .env(variables::SIZE, self.seating.workers.to_string())
            .envs(launch.job.collective.map(|route| (variables::COLLECTIVE, route.to_string())))
            .envs(launch.job.timeout.map(|seconds| (variables::TIMEOUT, seconds.to_string())))
            .envs((launch.output == Output::Prefixed).then_some((variables::SHOW_PLAN, "1")))
            .stdin(if member == 0 { Stdio::inherit() } else { Stdio::null() });
        if member > 0 || launch.output == Output::Prefixed {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let child = self.family.spawn(&mut command);
        let Child { stdout, stderr, .. } =
            child.with_context(|| format!("cannot start {:?}", words[0]))?;
        if let Some((stdout, stderr)) = stdout.zip(stderr) {
            let label = if is_worker { member.to_string() } else { self.seating.name(member) };
            let (first, second) = (format!("[{label}] "), format!("[{label}] "));
            scope.spawn(move || relay(stdout, &first, io::stdout()));
            scope.spawn(move || relay(stderr, &second, io::stderr()));
        }
        Ok(())
    }

    /// Returns once the ranks have ended, or the job has failed.
    fn watch(&mut self, signals: &mut Signals) -> Option<Failure> {
        let mut failed = None;
        loop {
            failed = failed.or(self.first_failed_member());
            if let Some(signal) = signals.pending().next() {
                let message =
                    format!("interrupted by {}", signal_name(signal).unwrap_or("a signal"));
                self.hub.fail(message.clone());
                return Some(Failure { message, status: 128 + signal as u8 });
            }
            if failed.is_some() || self.hub.cause().is_some() {
                return Some(self.explain(failed));
            }
            if self.family.have_ended(self.seating.workers) {
                return None;
            }
            std::thread::sleep(TICK);
        }
    }

    /// A member that has just ended badly, or has ended without joining ranks that wait for it.
    fn first_failed_member(&mut self) -> Option<usize> {
        let ended = self.family.reap();
        let status = |member: usize| self.family.status(member);
        let ranks = || 0..self.seating.workers;
        let crashed =
            ended.into_iter().find(|&member| status(member).is_some_and(|s| !s.success()));
        crashed.or_else(|| {
            let absent =
                ranks().find(|&rank| status(rank).is_some() && !self.hub.has_joined(rank))?;
            ranks().any(|rank| self.hub.has_joined(rank)).then_some(absent)
        })
    }

    fn explain(&mut self, failed: Option<usize>) -> Failure {
        failed.into_iter().for_each(|member| self.hub.lose(member));
        self.family.linger(LAST_WORDS);
        let cause = self.hub.cause().unwrap_or_else(|| {
            let who = self.seating.name(failed.unwrap_or_default());
            Cause { lost: failed, message: format!("{who} failed after the job had finished") }
        });
        let status = cause.lost.and_then(|member| self.family.status(member));
        let message =
            status.map_or(cause.message.clone(), |status| format!("{} ({status})", cause.message));
        let code = status.or(failed.and_then(|member| self.family.status(member)));
        Failure {
            message,
            status: code.as_ref().and_then(ExitStatus::code).map_or(1, |code| code.max(1) as u8),
        }
    }
}
