//! `rowferry run`.

use anyhow::{Result, bail};
use rowferry::internal::rehearse;

use crate::arguments::{JobFlags, Run};
use crate::mpirun::Mpirun;
use crate::rank::is_launcher;
use crate::supervisor::{self, Launch, Output};
use crate::{Invocation, print};

pub(crate) fn run(arguments: Run, invocation: &Invocation) -> Result<u8> {
    if !is_launcher(&arguments.job)? {
        bail!(
            "another launcher has started this job's processes already; give it the program itself"
        );
    }
    let launch = Launch {
        job: JobFlags { max_restarts: arguments.max_restarts, ..arguments.job.with_environment()? },
        program: arguments.program,
        output: Output::Prefixed,
    };
    if !arguments.dry_run {
        return supervisor::run(&launch, invocation);
    }
    let (seating, mpirun) = (launch.seating(), launch.mpirun()?);
    let wanted = launch.job.collective.unwrap_or_default();
    print(rehearse(
        seating.workers,
        seating.servers,
        launch.job.connect.clone(),
        wanted,
        mpirun.as_ref().and_then(Mpirun::family),
    )?)?;
    if !launch.program.is_empty() {
        print(match mpirun {
            Some(mpirun) => format!("would start {:?}", mpirun.command_line(&launch, invocation)),
            None => format!("would start {} × {:?}", seating.workers, launch.program),
        })?;
    }
    Ok(0)
}
