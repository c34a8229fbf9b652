//! `rowferry doctor`.

use anyhow::Result;
use rowferry_cluster::diagnostics::findings;
use rowferry_cluster::supervisor::Mpirun;

use crate::arguments::JobFlags;
use crate::rank::{is_launcher, on_every_rank};
use crate::{Invocation, print};

/// Joins the job that a launcher started, or a job of one, so the plan shown is a real one.
pub(crate) fn run(invocation: &Invocation) -> Result<u8> {
    let mut found = findings()?;
    if is_launcher(&JobFlags::default())? {
        let mpirun = Mpirun::find().map_or("none".to_owned(), |mpirun| mpirun.to_string());
        found.push(("mpirun", mpirun));
    }
    let flags = JobFlags { seeks_gpus: true, has_no_timeline: true, ..JobFlags::default() };
    on_every_rank(flags, 1, invocation, |job| {
        job.barrier()?;
        if job.rank() == 0 {
            for (topic, finding) in found {
                print(format_args!("{topic:<14} {finding}"))?;
            }
            print(format_args!("\n{}", job.plan()))?;
        }
        Ok(())
    })
}
