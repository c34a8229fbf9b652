//! `rowferry run`.

use anyhow::{Result, ensure};
use rowferry_cluster::diagnostics::dry_run;
use rowferry_cluster::supervisor::{self, Output};

use crate::arguments::{JobFlags, Run};
use crate::rank::is_launcher;
use crate::{Invocation, print};

pub(crate) fn run(arguments: Run, invocation: &Invocation) -> Result<u8> {
    ensure!(
        is_launcher(&arguments.job)?,
        "another launcher has started this job's processes already; give it the program itself"
    );
    let flags = JobFlags {
        max_restarts: arguments.max_restarts,
        min_workers: arguments.min_workers,
        ..arguments.job.with_environment()?
    };
    let launch = invocation.launch(&flags, arguments.program, Output::Prefixed)?;
    if !arguments.dry_run {
        return Ok(supervisor::run(&launch)?);
    }
    let mpirun = launch.mpirun()?;
    let family = mpirun.as_ref().and_then(|mpirun| mpirun.family);
    print(dry_run(
        launch.size,
        flags.connect,
        launch.has_replicas(),
        flags.collective.unwrap_or_default(),
        family,
    )?)?;
    if !launch.program.is_empty() {
        print(match mpirun {
            Some(mpirun) => format!("would start {:?}", launch.through(&mpirun)),
            None => format!("would start {} × {:?}", launch.size.workers, launch.program),
        })?;
    }
    Ok(0)
}
