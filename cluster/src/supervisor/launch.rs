//! What to start, and the environment that tells each process its place.

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::mpirun::Mpirun;
use super::{processes, torch_variables};
use crate::collective::Collective;
use crate::control::{Coordinator, JobSize};
use crate::error::{Error, Result};
use crate::settings::{DEFAULT_TIMEOUT, Settings};
use crate::variables::{self, Environment};

/// Where the ranks' output goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    /// For a user's program: every line gets its rank's number.
    Prefixed,
    /// For rowferry's own commands: rank 0 has the terminal to itself, and the others are prefixed.
    FirstRankDirect,
}

/// A job to start on this host.
#[derive(Clone)]
pub struct Launch {
    pub size: JobSize,
    /// Those that are set reach the processes as variables.
    pub settings: Settings,
    /// What each rank runs.
    pub program: Vec<OsString>,
    /// The command line that runs `rowferry` itself.
    pub rowferry: Vec<OsString>,
    pub output: Output,
    /// How often a job that has failed is started again.
    pub max_restarts: u32,
    /// If set, a restart after the loss of a worker has one fewer, down to so many.
    pub min_workers: Option<usize>,
    /// What a user must type to go on with a job that was stopped.
    pub resume_command: String,
}

/// Which start of which run an attempt is.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub run: u64,
    pub restarts: u32,
    /// `MASTER_PORT`, if the ranks run a user's program.
    pub torch_port: Option<u16>,
}

/// What a started process is to the job.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Participant(usize),
    /// It stands for all ranks.
    Mpirun,
    /// A server of a job with replicas, which is replaced when it ends.
    Replaceable(usize),
}

impl Launch {
    pub fn has_replicas(&self) -> bool {
        self.settings.replicas == Some(2)
    }

    /// Those that the job cannot do without.
    pub(super) fn participants(&self) -> JobSize {
        JobSize { servers: if self.has_replicas() { 0 } else { self.size.servers }, ..self.size }
    }

    /// The `mpirun` that starts the ranks, if this job needs one.
    pub fn mpirun(&self) -> Result<Option<Mpirun>> {
        (self.settings.collective == Some(Collective::Mpi)).then(Mpirun::find).transpose()
    }

    /// The command line by which `mpirun` starts the ranks.
    pub fn through(&self, mpirun: &Mpirun) -> Vec<OsString> {
        let mut words = mpirun.command_line(self.size.workers, self.output == Output::Prefixed);
        if self.output == Output::Prefixed {
            words.extend(self.rowferry_with(&["rank", "--"]));
        }
        [words, self.program.clone()].concat()
    }

    /// The job's timeout, as far as the launcher can know it.
    pub(super) fn timeout(&self) -> Duration {
        let inherited = Environment::REAL.read(variables::TIMEOUT).ok().flatten();
        let settings =
            Settings { timeout: self.settings.timeout.or(inherited), ..Settings::default() };
        settings.checked_timeout().unwrap_or(DEFAULT_TIMEOUT)
    }

    pub(super) fn rowferry_with(&self, arguments: &[&str]) -> Vec<OsString> {
        self.rowferry.iter().cloned().chain(arguments.iter().map(OsString::from)).collect()
    }

    pub(super) fn command(
        &self,
        words: &[OsString],
        role: Role,
        start: Start,
        coordinator: &Coordinator,
    ) -> Result<Command> {
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .env(variables::LAUNCHER, coordinator.address.to_string())
            .env(variables::TOKEN, &coordinator.token)
            .env(variables::RUN, start.run.to_string())
            .env(variables::RESTARTS, start.restarts.to_string());
        self.pass_settings(&mut command)?;
        if let Some(port) = start.torch_port {
            command.env(variables::SHOW_PLAN, "1");
            command.envs(torch_variables::of_job(self.size.workers, port));
        }
        let participant = match role {
            Role::Participant(participant) => participant,
            Role::Replaceable(server) => self.size.workers + server,
            Role::Mpirun => {
                // A signal to the launcher's group would make mpirun end the ranks before they can save.
                processes::start_in_own_session(&mut command);
                if self.output == Output::FirstRankDirect {
                    // So would one to every process of the job, as from a scheduler.
                    processes::block_stop_signals(&mut command);
                }
                return Ok(command);
            }
        };
        command.env(variables::RANK, participant.to_string());
        command.env(variables::SIZE, self.size.workers.to_string());
        if start.torch_port.is_some() && participant < self.size.workers {
            command.envs(torch_variables::of_rank(participant));
        }
        if participant > 0 {
            command.stdin(Stdio::null());
        }
        if participant > 0 || self.output == Output::Prefixed {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        Ok(command)
    }

    fn pass_settings(&self, command: &mut Command) -> Result<()> {
        let Settings { collective, timeout, threads, servers, replicas, timeline, .. } =
            &self.settings;
        if let Some(replicas) = replicas {
            command.env(variables::REPLICAS, replicas.to_string());
        }
        if let Some(collective) = collective {
            command.env(variables::COLLECTIVE, collective.to_string());
        }
        if let Some(seconds) = timeout {
            command.env(variables::TIMEOUT, seconds.to_string());
        }
        if let Some(threads) = threads {
            command.env(variables::THREADS, threads.to_string());
        }
        if let Some(path) = timeline {
            // The program may change its folder before it joins.
            let absolute = std::path::absolute(path).map_err(Error::cannot("find the timeline"))?;
            command.env(variables::TIMELINE, absolute);
        }
        let Some(servers) = servers else { return Ok(()) };
        command.env(variables::CONNECT, servers.addresses.join(","));
        if !servers.token.is_empty() {
            command.env(variables::SERVER_TOKEN, &servers.token);
        }
        if let Some(path) = &servers.authority {
            command.env(variables::TLS_CA, path);
        }
        Ok(())
    }
}
