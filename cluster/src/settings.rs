//! The choices that are made before a job starts, and the variables that override them.

use std::path::PathBuf;
use std::time::Duration;

use crate::collective::Collective;
use crate::error::{Error, Result};
use crate::servers::Servers;
use crate::variables::{self, Environment};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// Longer than any job, and short enough for every clock's arithmetic.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const MOST_THREADS: usize = 1024;

/// `rowferry::JobBuilder` explains each of these.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub collective: Option<Collective>,
    /// In seconds.
    pub timeout: Option<f64>,
    pub threads: Option<usize>,
    pub is_cpu_only: bool,
    /// The GPU that the program has taken already, in place of the one that the plan would give it.
    pub gpu: Option<usize>,
    pub servers: Option<Servers>,
    pub replicas: Option<usize>,
    pub timeline: Option<PathBuf>,
}

impl Settings {
    /// These settings, except where a variable says otherwise.
    pub fn with_environment(self) -> Result<Self> {
        let environment = Environment::REAL;
        // A path need not be text.
        let timeline = std::env::var_os(variables::TIMELINE).filter(|path| !path.is_empty());
        Ok(Self {
            collective: environment.read(variables::COLLECTIVE)?.or(self.collective),
            timeout: environment.read(variables::TIMEOUT)?.or(self.timeout),
            threads: environment
                .read_within(variables::THREADS, 1..=MOST_THREADS)?
                .or(self.threads),
            is_cpu_only: self.is_cpu_only,
            gpu: self.gpu,
            servers: Servers::from_environment_or(self.servers)?.or(Servers::of_launcher()?),
            replicas: environment.read_within(variables::REPLICAS, 1..=2)?.or(self.replicas),
            timeline: timeline.map(PathBuf::from).or(self.timeline),
        })
    }

    /// The longest wait for a peer that is alive.
    pub fn checked_timeout(&self) -> Result<Duration> {
        let Some(seconds) = self.timeout else { return Ok(DEFAULT_TIMEOUT) };
        if seconds.is_nan() || seconds <= 0.0 {
            return Err(Error::invalid(format!(
                "the timeout is {seconds} s, but must be more than 0"
            )));
        }
        Ok(Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT.as_secs_f64())))
    }

    pub fn checked_replicas(&self) -> Result<usize> {
        match self.replicas.unwrap_or(1) {
            replicas @ 1..=2 => Ok(replicas),
            other => Err(Error::invalid(format!("a job has 1 or 2 replicas, not {other}"))),
        }
    }

    pub(crate) fn checked_threads(&self) -> Result<Option<usize>> {
        match self.threads {
            None | Some(1..=MOST_THREADS) => Ok(self.threads),
            Some(threads) => Err(Error::invalid(format!(
                "a worker can have 1 to {MOST_THREADS} threads, but {threads} were asked for"
            ))),
        }
    }
}
