//! Runs one of rowferry's own commands on every rank of a job, starting the ranks if need be.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, bail};
use rowferry::Job;
use rowferry::internal::variables;

use crate::Invocation;
use crate::arguments::JobFlags;
use crate::supervisor::{self, Launch, Output};

/// Calls `work` on each rank, and returns the command's exit status.
pub(crate) fn on_every_rank(
    flags: &JobFlags,
    invocation: &Invocation,
    work: impl FnOnce(&Job) -> Result<()>,
) -> Result<u8> {
    if !invocation.is_rank {
        if std::env::var_os(variables::LAUNCHER).is_some()
            && flags.workers.or(flags.servers).is_some()
        {
            bail!("`rowferry run` has started this job's processes already; drop -n and --servers");
        }
        if flags.workers.unwrap_or(1) > 1 || flags.servers.unwrap_or(0) > 0 {
            let arguments =
                [OsString::from("--as-rank")].into_iter().chain(invocation.arguments.clone());
            let launch = Launch {
                job: flags,
                program: invocation.with(arguments),
                output: Output::FirstRankDirect,
            };
            return supervisor::run(&launch, invocation);
        }
    }
    let outcome = be_rank(flags, work);
    // The launcher prints the first cause, once for the whole job.
    if invocation.is_rank { Ok(outcome.is_err().into()) } else { outcome.map(|()| 0) }
}

fn be_rank(flags: &JobFlags, work: impl FnOnce(&Job) -> Result<()>) -> Result<()> {
    let mut builder = Job::builder().collective(flags.collective.unwrap_or_default());
    if let Some(seconds) = flags.timeout {
        builder = builder.timeout(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    let job = builder.init()?;
    match work(&job) {
        Ok(()) => Ok(job.finish()?),
        Err(error) => {
            job.abort(&error);
            Err(error)
        }
    }
}
