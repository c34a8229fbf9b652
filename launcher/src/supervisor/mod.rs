//! Starts a job's processes, holds its hub, and makes sure that they all end together.

mod family;
mod relay;
mod restart;
mod signals;
mod stop;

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
use rowferry::internal::{Cause, DEFAULT_TIMEOUT, Hub, Seating, variables};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level::signal_name;
use signals::Signals;
pub(crate) use signals::ending_signals;

use crate::arguments::JobFlags;
use crate::mpirun::Mpirun;
use crate::{Invocation, say, token, torch_variables};

/// How long processes get to end by themselves, and to print why, once the job is over.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// If they take longer than this, the cause is said at once.
const FIRST_WORDS: Duration = Duration::from_millis(500);

const MPIRUN_FAILED: &str = "mpirun failed";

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

    /// The job's timeout, as far as the launcher can know it.
    fn timeout(&self) -> Duration {
        let inherited = || std::env::var(variables::TIMEOUT).ok()?.trim().parse().ok();
        let seconds = self.job.timeout.or_else(inherited);
        seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).unwrap_or(DEFAULT_TIMEOUT)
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
    let is_program = launch.output == Output::Prefixed;
    let mut job = Supervised {
        launch,
        hub: &hub,
        start,
        torch_port: is_program
            .then(|| torch_variables::free_port(start.run, start.restarts))
            .transpose()?,
        stopped_by: None,
        server_token,
        family,
        roles: Vec::new(),
        relays: Relays::default(),
    };
    match mpirun {
        Some(mpirun) => job.start(Role::Mpirun, &mpirun.command_line(launch, invocation))?,
        None => (0..seating.workers)
            .try_for_each(|rank| job.start(Role::Member(rank), &launch.program))?,
    }
    for member in seating.workers..seating.workers + seating.servers {
        job.start(Role::Member(member), &invocation.with(["shard"]))?;
    }
    let mut failure = job.watch(signals);
    let Supervised { family, relays, stopped_by, .. } = job;
    drop(family);

    // All output comes before the last words. Only a job that succeeded waits for a slow reader.
    let ended = Instant::now();
    while !relays.are_done() && (failure.is_none() || ended.elapsed() < LAST_WORDS) {
        failure = failure.or_else(|| interference(signals, &relays));
        std::thread::sleep(TICK);
    }
    let failure = failure.or_else(|| interference(signals, &relays));
    let stopped = hub.stopped_by().or(stopped_by).map(|signal| Ending::Stopped { signal });
    // Once the ranks have saved and left, it no longer matters how the processes end.
    let failure = failure.filter(|_| hub.stopped_by().is_none() || !hub.is_released());
    Ok(failure.map(Ending::Failed).or(stopped).unwrap_or(Ending::Finished))
}

/// A reason to end the job that comes from outside it.
fn interference(signals: &mut Signals, relays: &Relays) -> Option<Failure> {
    signals.take().map(|signal| interrupted(signal.number)).or_else(|| lost_output(relays))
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
    /// `MASTER_PORT`, if the ranks run a program of the user's.
    torch_port: Option<u16>,
    /// The signal that was left to the program's own handlers.
    stopped_by: Option<i32>,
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
        if let Some(port) = self.torch_port {
            command.envs(torch_variables::of_job(seating.workers, port));
        }
        if role == Role::Mpirun {
            // A signal to the launcher's group would make mpirun end the ranks before they can save.
            family::start_in_own_session(&mut command);
        }
        if role == Role::Mpirun && *output == Output::FirstRankDirect {
            // So would one to every process of the job, as from a scheduler.
            family::shield_from_stop_signals(&mut command);
        }
        let mut label = String::new();
        if let Role::Member(member) = role {
            command
                .env(variables::RANK, member.to_string())
                .env(variables::SIZE, seating.workers.to_string());
            if self.torch_port.is_some() && member < seating.workers {
                command.envs(torch_variables::of_rank(member));
            }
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

    /// The number in the family of a process that was started.
    fn process_of(&self, role: Role) -> Option<usize> {
        self.roles.iter().position(|&known| known == role)
    }

    fn status(&self, role: Role) -> Option<ExitStatus> {
        self.family.status(self.process_of(role)?)
    }

    fn have_ranks_ended(&self) -> bool {
        self.family.have_ended(self.roles.len() - self.launch.seating().servers)
    }

    /// Returns once the ranks have ended, or the job has failed.
    fn watch(&mut self, signals: &mut Signals) -> Option<Failure> {
        loop {
            // A signal to the whole group arrives here before any process has died of it.
            self.family.reap();
            if let Some(signal) = signals.take() {
                return self.stop(signal, signals);
            }
            if let Some(failure) = lost_output(&self.relays) {
                return Some(self.give_up(failure));
            }
            let failed = self.failed().next();
            if failed.is_some() || self.hub.cause().is_some() {
                return Some(self.explain(failed));
            }
            if self.have_ranks_ended() {
                return None;
            }
            std::thread::sleep(TICK);
        }
    }

    fn give_up(&self, failure: Failure) -> Failure {
        self.hub.fail(failure.message.clone());
        failure
    }

    /// The processes that have ended badly, and ranks that ended without joining those that wait.
    fn failed(&self) -> impl Iterator<Item = Role> {
        let has_failed = |role: Role, status: ExitStatus| match role {
            _ if !status.success() => true,
            Role::Member(rank) => !self.hub.has_joined(rank) && self.has_any_rank_joined(),
            Role::Mpirun => false,
        };
        let ended = self.family.ended().map(|(process, status)| (self.roles[process], status));
        ended.filter(move |&(role, status)| has_failed(role, status)).map(|(role, _)| role)
    }

    fn has_any_rank_joined(&self) -> bool {
        (0..self.launch.seating().workers).any(|rank| self.hub.has_joined(rank))
    }

    /// Ends the job because of this process, unless it has ended already.
    fn report(&self, failed: Role) {
        match failed {
            Role::Member(member) => self.hub.lose(member),
            Role::Mpirun => self.hub.fail(MPIRUN_FAILED.to_owned()),
        }
    }

    fn explain(&mut self, failed: Option<Role>) -> Failure {
        if let Some(role) = failed {
            self.report(role);
        }
        let fallback = match failed {
            Some(Role::Member(member)) => {
                format!("{} failed after the job had finished", self.launch.seating().name(member))
            }
            Some(Role::Mpirun) => MPIRUN_FAILED.to_owned(),
            None => "the ranks ended before the job did".to_owned(),
        };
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
        let may_restart = self.hub.stopped_by().is_none()
            && !self.roles.iter().filter_map(|&role| self.status(role)).any(is_final);
        let code =
            status.or(failed.and_then(|role| self.status(role))).and_then(|status| status.code());
        Failure { message, status: code.map_or(1, |code| code.max(1) as u8), may_restart }
    }
}
