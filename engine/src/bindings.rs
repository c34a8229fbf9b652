//! What a binding to another language needs beyond the public API. No compatibility promise.
//!
//! There, a framework owns the dense weights and the order of a step, and objects have no single
//! owner. So rounds are made call by call, one sequence for each *stream*, and nothing is consumed.

use std::net::IpAddr;
use std::sync::Arc;

use rowferry_kernels::cuda::Span;
use rowferry_pserver::{Contribution, Gradient};

use crate::bootstrap::{Ticket, needs_torch_store, shard_address};
use crate::table::select;
use crate::{
    Checkpoints, CudaTensor, Job, JobBuilder, Optimizer, Prefetch, Result, Rows, Table,
    TableBuilder,
};

/// Whether only torch's store can bring the ranks together.
pub fn is_torchrun_across_hosts() -> Result<bool> {
    needs_torch_store()
}

/// Has `builder` join as rank 0, and returns what the others need for [`accept`].
pub fn host(builder: &mut JobBuilder, size: usize, is_one_host: bool) -> Result<String> {
    Ok(builder.ticket.insert(Ticket::hosting_for(size, is_one_host)?).invitation())
}

/// Has `builder` join the job of the rank 0 that made `invitation`.
pub fn accept(builder: &mut JobBuilder, rank: usize, size: usize, invitation: &str) {
    builder.ticket = Some(Ticket::invited((rank, size), invitation));
}

/// An address of this host that ranks on other hosts can reach.
pub fn outward_address(job: &Job) -> Result<IpAddr> {
    shard_address(job.core.member.own_address()?)
}

/// [`Job::finish`].
pub fn finish(job: &Job) -> Result<()> {
    job.leave().map(|()| job.core.release_servers())
}

/// [`Job::abort`].
pub fn abort(job: &Job, cause: &str) {
    job.core.abort(cause);
}

/// Whether the job has finished or failed.
pub fn has_ended(job: &Job) -> bool {
    job.core.member.alarm().cause().is_some()
}

/// Fails if the job has ended.
pub fn check_alive(job: &Job) -> Result<()> {
    job.core.check_alive("a step")
}

/// Lists dense weights that the framework holds.
pub fn add_to_plan(job: &Job, name: &str, description: &str) {
    job.core.plan.lock().add_foreign(name, description);
}

/// Has rank 0 print the plan, once, if the launcher asked for that.
pub fn show_plan(job: &Job) {
    job.show_plan_once();
}

/// Refuses hyperparameters that make no sense.
pub fn check_optimizer(optimizer: &Optimizer, name: &str) -> Result<()> {
    optimizer.check(name)
}

/// Gives a table the initial values of one called `origin`.
pub fn with_origin<'job>(mut table: TableBuilder<'job>, origin: &str) -> TableBuilder<'job> {
    table.spec.origin = origin.to_owned();
    table
}

/// [`Table::set`], for the rows that a model starts from.
pub fn set_initial(table: &Table, ids: &[u64], values: &[f32]) -> Result<()> {
    table.set_as(ids, values, true)
}

/// Has a table whose servers have lost rows fail at its first use, and not when it is declared, so
/// that a load can mend it in between.
pub fn expect_load(job: &Job) {
    job.core.expects_load.store(true, std::sync::atomic::Ordering::Relaxed);
}

/// Overwrites the optimizer's state of some rows, in the order that checkpoints have it, and the
/// table's step count. The weights stay. One rank calls it, between steps.
pub fn set_optimizer_state(table: &Table, ids: &[u64], state: &[f32], steps: u64) -> Result<()> {
    table.set_state(ids, state, steps)
}

/// Limits a folder's saves and loads to these tables, under these names.
pub fn select_tables<'a>(
    checkpoints: &mut Checkpoints,
    tables: impl Iterator<Item = (&'a str, &'a Table)>,
) {
    checkpoints.selected =
        Some(tables.map(|(name, table)| (name.to_owned(), table.spec.clone())).collect());
}

/// Changes how many checkpoints stay.
pub fn set_keep(checkpoints: &mut Checkpoints, keep: usize) {
    checkpoints.keep = keep.max(1);
}

/// A tensor's memory, for the kernels.
pub fn span_of(tensor: &CudaTensor) -> Span {
    tensor.span
}

/// Ids to send gradients for, with no values.
pub fn only_ids(table: &Table, ids: &[u64]) -> Result<Rows> {
    let selection = Arc::new(select(&table.spec, ids, table.core.client.shards())?);
    Ok(Rows { table: table.clone(), selection, values: Vec::new().into() })
}

/// A checked gradient for the distinct ids of some rows.
pub struct RowGradient(Gradient);

impl RowGradient {
    /// A value that is not finite ends the job.
    pub fn new(rows: &Rows, values: Vec<f32>) -> Result<Self> {
        rows.table.check_length("gradient", &values, rows.distinct_ids().len())?;
        rows.gradient(values).map(Self)
    }
}

/// All ranks count alike. Each has scaled its gradients by its own weight.
fn contribution(job: &Job, stream: &str, gradients: Vec<RowGradient>) -> Result<Contribution> {
    job.core.check_alive("a step")?;
    let gradients = gradients.into_iter().map(|gradient| gradient.0).collect();
    Ok(Contribution { optimizer: stream.to_owned(), weight: 1.0, gradients })
}

/// Starts a round that applies the mean gradient, and reads `lookups` after it.
pub fn send_rows(
    job: &Job,
    stream: &str,
    gradients: Vec<RowGradient>,
    lookups: &[(&Table, &[u64])],
) -> Result<Vec<Prefetch>> {
    let (contribution, (lookups, prefetches)) =
        (contribution(job, stream, gradients)?, job.prepare(lookups)?);
    job.core.end_round(stream, |client| client.send(contribution, lookups)).map(|()| prefetches)
}

/// Has the shards hold the mean gradient for [`decide_rows`], and returns its sum of squares.
pub fn hold_rows(job: &Job, stream: &str, gradients: Vec<RowGradient>) -> Result<f64> {
    job.core.hold(contribution(job, stream, gradients)?)
}

/// Starts a round that applies the held gradient times `scale`, or drops it.
pub fn decide_rows(
    job: &Job,
    stream: &str,
    scale: Option<f32>,
    lookups: &[(&Table, &[u64])],
) -> Result<Vec<Prefetch>> {
    job.core.check_alive("a step")?;
    let (lookups, prefetches) = job.prepare(lookups)?;
    job.core
        .end_round(stream, |client| client.commit(stream.to_owned(), scale, lookups))
        .map(|()| prefetches)
}
