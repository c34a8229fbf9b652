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
use rowferry::Collective;
use rowferry::internal::{Cause, Hub, Seating, variables};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use crate::arguments::JobFlags;
use crate::mpirun::Mpirun;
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

pub(crate) struct Launch {
    pub job: JobFlags,
    /// What each rank runs.
    pub program: Vec<OsString>,
    pub output: Output,
}

impl Launch {
    pub(crate) fn seating(&self) -> Seating {
        Seating { workers: self.job.workers.unwrap_or(1), servers: self.job.servers.unwrap_or(0) }
    }

    /// The `mpirun` that starts the ranks, if this job needs one.
    pub(crate) fn mpirun(&self) -> Result<Option<Mpirun>> {
        (self.job.collective == Some(Collective::Mpi)).then(Mpirun::find).transpose()
    }
}

/// What a failed job says, and the status that the launcher exits with.
struct Failure {
    message: String,
    status: u8,
}

/// Runs a job to its end, and returns the launcher's exit status.
pub(crate) fn run(launch: &Launch, invocation: &Invocation) -> Result<u8> {
    let (seating, mpirun) = (launch.seating(), launch.mpirun()?);
    let hub = Hub::on_loopback(seating)?;
    let mut signals =
        Signals::new([SIGINT, SIGTERM, SIGHUP]).context("cannot watch for signals")?;
    // The scope outlives the family, so all output is out before the last words.
    let failure = std::thread::scope(|scope| -> Result<_> {
        let family = Family::new().context("cannot supervise processes")?;
        let mut job = Supervised { launch, hub: &hub, family, roles: Vec::new() };
        match mpirun {
            Some(mpirun) => job.start(Role::Mpirun, &mpirun.command_line(launch), scope)?,
            None => (0..seating.workers)
                .try_for_each(|rank| job.start(Role::Member(rank), &launch.program, scope))?,
        }
        for member in seating.workers..seating.workers + seating.servers {
            job.start(Role::Member(member), &invocation.with(["shard"]), scope)?;
        }
        Ok(job.watch(&mut signals))
    })?;
    Ok(failure.map_or(0, |Failure { message, status }| {
        say(format_args!("error: {message}"));
        status
    }))
}

/// What a started process is to the job.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Member(usize),
    /// It stands for all ranks.
    Mpirun,
}

struct Supervised<'a> {
    launch: &'a Launch,
    hub: &'a Hub,
    family: Family,
    /// For each process of the family. Servers come last.
    roles: Vec<Role>,
}

impl Supervised<'_> {
    fn start<'scope>(
        &mut self,
        role: Role,
        words: &[OsString],
        scope: &'scope Scope<'scope, '_>,
    ) -> Result<()> {
        let (Launch { job, output, .. }, seating) = (self.launch, self.launch.seating());
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .env(variables::LAUNCHER, self.hub.address().to_string())
            .env(variables::TOKEN, self.hub.token())
            .envs(job.collective.map(|route| (variables::COLLECTIVE, route.to_string())))
            .envs(job.timeout.map(|seconds| (variables::TIMEOUT, seconds.to_string())))
            .envs((*output == Output::Prefixed).then_some((variables::SHOW_PLAN, "1")))
            .stdin(if self.roles.is_empty() { Stdio::inherit() } else { Stdio::null() });
        let mut label = String::new();
        if let Role::Member(member) = role {
            command
                .env(variables::RANK, member.to_string())
                .env(variables::SIZE, seating.workers.to_string());
            label =
                if member < seating.workers { member.to_string() } else { seating.name(member) };
            if member > 0 || *output == Output::Prefixed {
                command.stdout(Stdio::piped()).stderr(Stdio::piped());
            }
        }
        let child = self.family.spawn(&mut command);
        let Child { stdout, stderr, .. } =
            child.with_context(|| format!("cannot start {:?}", words[0]))?;
        self.roles.push(role);
        if let Some((stdout, stderr)) = stdout.zip(stderr) {
            let (first, second) = (format!("[{label}] "), format!("[{label}] "));
            scope.spawn(move || relay(stdout, &first, io::stdout()));
            scope.spawn(move || relay(stderr, &second, io::stderr()));
        }
        Ok(())
    }

    fn status(&self, role: Role) -> Option<ExitStatus> {
        self.family.status(self.roles.iter().position(|&known| known == role)?)
    }

    /// Returns once the ranks have ended, or the job has failed.
    fn watch(&mut self, signals: &mut Signals) -> Option<Failure> {
        loop {
            let failed = self.first_to_fail();
            if let Some(signal) = signals.pending().next() {
                let message =
                    format!("interrupted by {}", signal_name(signal).unwrap_or("a signal"));
                self.hub.fail(message.clone());
                return Some(Failure { message, status: 128 + signal as u8 });
            }
            if failed.is_some() || self.hub.cause().is_some() {
                return Some(self.explain(failed));
            }
            if self.family.have_ended(self.roles.len() - self.launch.seating().servers) {
                return None;
            }
            std::thread::sleep(TICK);
        }
    }

    /// A process that has just ended badly, or a rank that ended without joining those that wait.
    fn first_to_fail(&mut self) -> Option<Role> {
        let mut ended = self.family.reap().into_iter();
        let crashed =
            ended.find(|&process| self.family.status(process).is_some_and(|s| !s.success()));
        crashed.map(|process| self.roles[process]).or_else(|| {
            let ranks = || 0..self.launch.seating().workers;
            let is_gone =
                |rank| self.roles[0] != Role::Mpirun && self.family.status(rank).is_some();
            let absent = ranks().find(|&rank| is_gone(rank) && !self.hub.has_joined(rank))?;
            ranks().any(|rank| self.hub.has_joined(rank)).then_some(Role::Member(absent))
        })
    }

    fn explain(&mut self, failed: Option<Role>) -> Failure {
        let mut fallback = "mpirun failed".to_owned();
        match failed {
            Some(Role::Member(member)) => {
                self.hub.lose(member);
                fallback = format!(
                    "{} failed after the job had finished",
                    self.launch.seating().name(member)
                );
            }
            Some(Role::Mpirun) => self.hub.fail(fallback.clone()),
            None => {}
        }
        self.family.linger(LAST_WORDS);
        let (lost, message) = match self.hub.cause() {
            Some(Cause { lost, message }) => (lost.map(Role::Member), message),
            None => (failed, fallback),
        };
        let status = lost.and_then(|role| self.status(role));
        let message = status.map_or(message.clone(), |status| format!("{message} ({status})"));
        let code =
            status.or(failed.and_then(|role| self.status(role))).and_then(|status| status.code());
        Failure { message, status: code.map_or(1, |code| code.max(1) as u8) }
    }
}
