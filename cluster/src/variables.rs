//! The environment variables by which a launcher, or a user, talks to `Job::init`.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::error::{Error, Result};

/// This process's number: its rank, or the worker count plus its server number.
pub const RANK: &str = "ROWFERRY_RANK";
/// The number of ranks.
pub const SIZE: &str = "ROWFERRY_SIZE";
/// The job's secret.
pub const TOKEN: &str = "ROWFERRY_TOKEN";
/// Where the `rowferry` command that started this process listens.
pub const LAUNCHER: &str = "ROWFERRY_LAUNCHER";
/// A number that all restarts of a job share.
pub const RUN: &str = "ROWFERRY_RUN";
/// How often the job has been started again.
pub const RESTARTS: &str = "ROWFERRY_RESTARTS";
/// `host:port` where rank 0 listens and the others find it.
pub const RENDEZVOUS: &str = "ROWFERRY_RENDEZVOUS";
/// The network interface for traffic between hosts.
pub const IFNAME: &str = "ROWFERRY_IFNAME";
/// The path of `libmpi`, or `none`.
pub const MPI_LIBRARY: &str = "ROWFERRY_MPI_LIBRARY";
/// The program that `--collective mpi` starts.
pub const MPIRUN: &str = "ROWFERRY_MPIRUN";
/// The addresses of running servers, separated by commas.
pub const CONNECT: &str = "ROWFERRY_CONNECT";
/// Their token.
pub const SERVER_TOKEN: &str = "ROWFERRY_SERVER_TOKEN";
/// The PEM file of the authority that signed their certificates.
pub const TLS_CA: &str = "ROWFERRY_TLS_CA";
/// The addresses of the servers that the launcher has started, in a job with replicas.
pub const OWN_SERVERS: &str = "ROWFERRY_OWN_SERVERS";
/// On how many servers each shard is.
pub const REPLICAS: &str = "ROWFERRY_REPLICAS";
/// The route for dense gradients.
pub const COLLECTIVE: &str = "ROWFERRY_COLLECTIVE";
/// The longest wait for a live peer, in seconds.
pub const TIMEOUT: &str = "ROWFERRY_TIMEOUT";
/// The file of a Chrome trace, which all processes of the job add to.
pub const TIMELINE: &str = "ROWFERRY_TIMELINE";
/// The compute threads of each worker.
pub const THREADS: &str = "ROWFERRY_THREADS";
/// The time between two heartbeats, in seconds.
pub const HEARTBEAT: &str = "ROWFERRY_HEARTBEAT";
/// When set, rank 0 prints the plan before its first step.
pub const SHOW_PLAN: &str = "ROWFERRY_SHOW_PLAN";

/// A process's environment, as a function so that tests can pass any.
#[derive(Clone, Copy)]
pub(crate) struct Environment<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    pub(crate) const REAL: Environment<'static> =
        Environment(&|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()));

    /// An empty variable counts as unset.
    pub(crate) fn has(self, name: &str) -> bool {
        self.0(name).is_some_and(|value| !value.is_empty())
    }

    pub(crate) fn read<T: FromStr<Err: Display>>(self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.0(name).filter(|value| !value.is_empty()) else { return Ok(None) };
        let parsed = value.trim().parse();
        parsed.map(Some).map_err(|why| Error::invalid(format!("{name} is {value:?}: {why}")))
    }

    pub(crate) fn read_within<T>(self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: FromStr + PartialOrd + Display,
    {
        let Some(value) = self.read::<String>(name)? else { return Ok(None) };
        match value.parse() {
            Ok(number) if range.contains(&number) => Ok(Some(number)),
            _ => Err(Error::invalid(format!(
                "{name} is {value:?}, but must be a number from {} to {}",
                range.start(),
                range.end()
            ))),
        }
    }

    /// The value of a variable that must come with the one named `reason`.
    pub(crate) fn require<T: FromStr<Err: Display>>(self, name: &str, reason: &str) -> Result<T> {
        let absent =
            || Error::invalid(format!("{reason} is set, but {name} is not; set both or neither"));
        self.read(name)?.ok_or_else(absent)
    }
}
