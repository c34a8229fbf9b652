//! Runs one of rowferry's own commands on every rank of a job, starting the ranks if need be.

use anyhow::{Result, ensure};
use rowferry::{Collective, ErrorKind, Job};
use rowferry_cluster::supervisor::{self, Output};
use rowferry_cluster::{Launcher, Placement, variables};

use crate::Invocation;
use crate::arguments::JobFlags;

/// Calls `work` on each rank, and returns the command's exit status.
pub(crate) fn on_every_rank(
    flags: JobFlags,
    default_workers: usize,
    invocation: &Invocation,
    work: impl FnOnce(&Job) -> Result<()>,
) -> Result<u8> {
    let mut flags = flags.with_environment()?;
    if !invocation.is_rank && is_launcher(&flags)? {
        let workers = *flags.workers.get_or_insert(default_workers);
        if workers > 1
            || flags.max_restarts > 0
            || flags.own_servers() > 0
            || flags.collective == Some(Collective::Mpi)
        {
            let program =
                [&invocation.itself, &["--as-rank".into()][..], &invocation.arguments].concat();
            let launch = invocation.launch(&flags, program, Output::FirstRankDirect)?;
            return Ok(supervisor::run(&launch)?);
        }
    }
    let job = join(flags)?;
    let outcome = match work(&job) {
        Ok(()) => job.finish().map_err(Into::into),
        Err(error) => {
            job.abort(format_args!("{error:#}"));
            Err(error)
        }
    };
    // The launcher prints the first cause, once for the whole job.
    match outcome {
        Err(error) if invocation.is_rank => {
            Ok(if may_be_transient(&error) { 1 } else { supervisor::DO_NOT_RESTART })
        }
        outcome => outcome.map(|()| 0),
    }
}

/// Whether the same command could get past this error when it is started again.
fn may_be_transient(error: &anyhow::Error) -> bool {
    let of_job = match error.downcast_ref() {
        Some(rowferry_ctr::Error::Job(error)) => Some(error),
        _ => error.downcast_ref::<rowferry::Error>(),
    };
    of_job.is_some_and(|error| {
        matches!(error.kind(), ErrorKind::Aborted | ErrorKind::System | ErrorKind::Timeout)
    })
}

/// Whether starting processes is up to this one. If another launcher did it, `flags` must not ask.
pub(crate) fn is_launcher(flags: &JobFlags) -> Result<bool> {
    let Some(Placement { launcher, size, .. }) = Placement::detect()? else { return Ok(true) };
    // A shell or a script in a Slurm step of one task may use its cores as it likes.
    if launcher == Launcher::Srun && size == 1 {
        return Ok(true);
    }
    ensure!(
        flags.workers.or(flags.servers).is_none(),
        "{launcher} has started this job's processes already, so -n and --servers have no \
         place; for servers of their own, start them with `rowferry serve` and pass --connect"
    );
    ensure!(
        flags.max_restarts == 0,
        "{launcher} has started this job's processes, so only it can start them again; drop \
         --max-restarts, and have it repeat the command with --resume"
    );
    Ok(false)
}

fn join(mut flags: JobFlags) -> Result<Job> {
    if std::env::var_os(variables::CONNECT).is_some() {
        // A launcher has read the token already, and passed it on.
        flags = JobFlags { connect: Vec::new(), token_file: None, tls_ca: None, ..flags };
    }
    let mut settings = flags.settings()?.with_environment()?;
    // A flag counts for more than a variable.
    settings.timeout = flags.timeout.or(settings.timeout);
    settings.threads = flags.threads.or(settings.threads);
    settings.replicas = flags.replicas.or(settings.replicas);
    settings.timeline = flags.timeline.or(settings.timeline.filter(|_| !flags.has_no_timeline));
    Ok(rowferry::internal::join(None, &settings)?)
}
