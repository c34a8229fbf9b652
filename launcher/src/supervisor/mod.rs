//! Starts a job's processes, holds its hub, and makes sure that they all end together.

mod family;
mod relay;
mod restart;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use family::{Family, TICK};
use relay::Relays;
use restart::Start;
pub(crate) use restart::{HOPELESS, run};
use rowferry::Collective;
use rowferry::internal::{Cause, Hub, SIGNAL_ECHO, Seating, variables};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use crate::arguments::JobFlags;
use crate::mpirun::Mpirun;
use crate::{Invocation, say, token};

/// How long processes get to end by themselves, and to print why, once the job is over.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// If they take longer than this, the cause is said at once.
const FIRST_WORDS: Duration = Duration::from_millis(500);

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
    may_restart: bool,
}

enum Ending {
    Finished,
    /// The ranks stopped early because a signal asked them to.
    Stopped {
        signal: i32,
    },
    Failed(Failure),
}

/// Starts a job's processes, and returns once all have ended.
fn attempt(
    launch: &Launch,
    invocation: &Invocation,
    start: Start,
    signals: &mut Signals,
) -> Result<Ending> {
    let (seating, mpirun) = (launch.seating(), launch.mpirun()?);
    let server_token = launch.job.token_file.as_deref().map(token::read).transpose()?;
    let hub = Hub::on_loopback(seating)?;
    let family = Family::new().context("cannot supervise processes")?;
    let mut job = Supervised {
        launch,
        hub: &hub,
        start,
        stopping_since: None,
        server_token,
        family,
        roles: Vec::new(),
        relays: Relays::default(),
    };
    match mpirun {
        Some(mpirun) => job.start(Role::Mpirun, &mpirun.command_line(launch))?,
        None => (0..seating.workers)
            .try_for_each(|rank| job.start(Role::Member(rank), &launch.program))?,
    }
    for member in seating.workers..seating.workers + seating.servers {
        job.start(Role::Member(member), &invocation.with(["shard"]))?;
    }
    let mut failure = job.watch(signals);
    let Supervised { family, relays, .. } = job;
    drop(family);

    // All output comes before the last words. Only a job that succeeded waits for a slow reader.
    let ended = Instant::now();
    while !relays.are_done() && (failure.is_none() || ended.elapsed() < LAST_WORDS) {
        failure = failure.or_else(|| interference(signals, &relays));
        std::thread::sleep(TICK);
    }
    let failure = failure.or_else(|| interference(signals, &relays));
    let stopped = hub.stopped_by().map(|signal| Ending::Stopped { signal });
    // Once the ranks have saved and left, it no longer matters how the processes end.
    let failure = failure.filter(|_| stopped.is_none() || hub.cause().is_some());
    Ok(failure.map(Ending::Failed).or(stopped).unwrap_or(Ending::Finished))
}

/// Under `nohup`, SIGHUP stays ignored, here and in the processes started.
pub(crate) fn ending_signals() -> Vec<i32> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let hang_up = (ignored.unwrap_or(0) >> (SIGHUP - 1) & 1 == 0).then_some(SIGHUP);
    [SIGINT, SIGTERM].into_iter().chain(hang_up).collect()
}

/// A reason to end the job that comes from outside it.
fn interference(signals: &mut Signals, relays: &Relays) -> Option<Failure> {
    signals.pending().next().map(interrupted).or_else(|| lost_output(relays))
}

fn interrupted(signal: i32) -> Failure {
    let message = format!("interrupted by {}", signal_name(signal).unwrap_or("a signal"));
    Failure { message, status: 128 + signal as u8, may_restart: false }
}

fn lost_output(relays: &Relays) -> Option<Failure> {
    let message = format!("cannot write the job's output: {}", relays.failure()?);
    Some(Failure { message, status: 1, may_restart: false })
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
    start: Start,
    /// When a signal was passed on to the ranks.
    stopping_since: Option<Instant>,
    server_token: Option<String>,
    family: Family,
    /// For each process of the family. Servers come last.
    roles: Vec<Role>,
    relays: Relays,
}

impl Supervised<'_> {
    fn start(&mut self, role: Role, words: &[OsString]) -> Result<()> {
        let (Launch { job, output, .. }, seating) = (self.launch, self.launch.seating());
        // The program may change its folder before it joins.
        let timeline = job.timeline.as_ref().map(std::path::absolute).transpose()?;
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .env(variables::LAUNCHER, self.hub.address().to_string())
            .env(variables::RUN, self.start.run.to_string())
            .env(variables::RESTARTS, self.start.restarts.to_string())
            .env(variables::TOKEN, self.hub.token())
            .envs(job.collective.map(|route| (variables::COLLECTIVE, route.to_string())))
            .envs((!job.connect.is_empty()).then(|| (variables::CONNECT, job.connect.join(","))))
            .envs(self.server_token.as_ref().map(|token| (variables::SERVER_TOKEN, token)))
            .envs(job.tls_ca.as_ref().map(|path| (variables::TLS_CA, path)))
            .envs(job.timeout.map(|seconds| (variables::TIMEOUT, seconds.to_string())))
            .envs(timeline.map(|path| (variables::TIMELINE, path)))
            .envs((*output == Output::Prefixed).then_some((variables::SHOW_PLAN, "1")))
            .stdin(if self.roles.is_empty() { Stdio::inherit() } else { Stdio::null() });
        if role == Role::Mpirun && *output == Output::FirstRankDirect {
            // These would make mpirun end the ranks before they can save.
            family::shield_from_stop_signals(&mut command);
        }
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
            let relayed = self.relays.add(stdout, &label, io::stdout());
            relayed
                .and_then(|()| self.relays.add(stderr, &label, io::stderr()))
                .context("cannot start a thread")?;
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
            let signal = signals.pending().next();
            let is_passed_on = signal.is_some_and(|signal| self.pass_on(signal));
            let interruption = signal.filter(|_| !is_passed_on).map(interrupted);
            if let Some(failure) = interruption.or_else(|| lost_output(&self.relays)) {
                self.hub.fail(failure.message.clone());
                return Some(failure);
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

    /// Whether the ranks will save and stop for this signal. They get one chance.
    fn pass_on(&mut self, signal: i32) -> bool {
        if let Some(since) = self.stopping_since {
            return since.elapsed() < SIGNAL_ECHO;
        }
        let is_passed_on = signal != SIGHUP && self.hub.request_stop(signal);
        if is_passed_on {
            self.stopping_since = Some(Instant::now());
            say("stopping at the next step; a second signal ends the job at once");
        }
        is_passed_on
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
        self.family.linger(FIRST_WORDS);
        if let Some(cause) = self.hub.cause().filter(|_| !self.family.have_ended(usize::MAX)) {
            say(format_args!("ending the job: {}", cause.message));
        }
        self.family.linger(LAST_WORDS - FIRST_WORDS);
        let (lost, message, witness) = match self.hub.cause() {
            Some(Cause { lost, message, witness }) => {
                (lost.map(Role::Member), message, witness.filter(|_| lost.is_some()))
            }
            None => (failed, fallback, None),
        };
        let status = lost.and_then(|role| self.status(role));
        let message = status.map_or(message.clone(), |status| format!("{message} ({status})"));
        let message = witness.map_or(message.clone(), |witness| format!("{message}; {witness}"));
        let is_final = |status: ExitStatus| {
            status.code() == Some(HOPELESS.into())
                || matches!(status.signal(), Some(SIGINT | SIGTERM))
        };
        let may_restart = self.stopping_since.is_none()
            && self.hub.stopped_by().is_none()
            && !self.roles.iter().filter_map(|&role| self.status(role)).any(is_final);
        let code =
            status.or(failed.and_then(|role| self.status(role))).and_then(|status| status.code());
        Failure { message, status: code.map_or(1, |code| code.max(1) as u8), may_restart }
    }
}
