//! The end of a round: its gradients are applied, held, or dropped.

use std::sync::Arc;

use rowferry_table::Norms;
use rowferry_timeline::{Track, span};
use tonic::Status;

use super::merge::{Merged, Unmerged, by_table};
use crate::catalog::requests::{Action, RowGradients, SendPart};
use crate::catalog::{Catalog, Lease};
use crate::{limits, proto};

/// Merged gradients that wait for the next round to commit or drop them.
pub(crate) struct Held {
    tables: Vec<Merged>,
    /// For each of the tables, and each partition.
    norms: Vec<Vec<Norms>>,
    pub refusal: Option<String>,
}

impl Held {
    /// One sum for each of so many partitions. A partition's rows come in the same order at any shard
    /// count, so adding these up in order gives the same bits too.
    pub(crate) fn squared_norms(&self, partitions: usize) -> Vec<f64> {
        let sum = |partition: usize| self.norms.iter().map(|table| table[partition].squares).sum();
        (0..partitions).map(sum).collect()
    }

    pub(crate) fn norms(&self) -> Vec<proto::Norms> {
        let tables = self.tables.iter().zip(&self.norms);
        tables.map(|(merged, norms)| proto::Norms::of(merged.entry.name(), norms)).collect()
    }
}

/// What a round leaves behind.
pub(crate) type MaybeHeld = Option<Arc<Held>>;

/// About how many values closing a round has to go through for `part`.
pub(crate) fn cost(part: &SendPart) -> usize {
    match part.action {
        // What is held is not known here, and may be much.
        Action::Commit(_) => limits::MESSAGE_BYTES,
        _ if part.gradients.iter().any(RowGradients::sweeps) => limits::MESSAGE_BYTES,
        _ => part.gradients.iter().map(|it| it.ids.len() * it.entry.spec.width).sum(),
    }
}

/// Closes one round of `job`. `sends` is each worker's parts.
pub(crate) fn close(
    job: &Arc<Lease>,
    catalog: &Catalog,
    held: MaybeHeld,
    sends: Vec<Vec<SendPart>>,
) -> Result<MaybeHeld, Status> {
    let executor = &catalog.resources.executor;
    let _applying = catalog.applying.read();
    let actions: Vec<Action> =
        sends.iter().filter_map(|parts| Some(parts.last()?.action)).collect();
    if let Some(other) = actions.iter().position(|action| *action != actions[0]) {
        return Err(Status::invalid_argument(format!(
            "rank 0 ends the step with {:?}, but rank {other} with {:?}; all ranks must do the same, so clip or measure a table's gradient on all or on none",
            actions[0], actions[other]
        )));
    }
    let merge_all = |tables: Vec<Unmerged>| {
        tables.into_iter().map(|table| table.merge(executor)).collect::<Result<Vec<_>, _>>()
    };
    match (actions[0], held) {
        (Action::Apply, None) => {
            let tables = by_table(sends)?;
            if tables.iter().all(Unmerged::is_safe) {
                // Each table's sums are then applied while they are in the cache.
                tables.iter().try_for_each(|table| table.entry.begin_step(job))?;
                tables.into_iter().try_for_each(|table| update(&table.merge(executor)?))?;
                return Ok(None);
            }
            let tables = merge_all(tables)?;
            if let Some(why) = refusal(&tables)? {
                return Err(Status::resource_exhausted(why));
            }
            apply(job, &tables)
        }
        (Action::Hold, None) => {
            let tables = merge_all(by_table(sends)?)?;
            let refusal = refusal(&tables)?;
            let norms = tables.iter().map(norms).collect::<Result<_, _>>()?;
            Ok(Some(Arc::new(Held { tables, norms, refusal })))
        }
        (Action::Commit(scale), Some(held)) => match &held.refusal {
            Some(why) => Err(Status::resource_exhausted(why)),
            None if scale == 1.0 => apply(job, &held.tables),
            None => {
                let tables = held.tables.iter().map(|table| scaled(table, scale));
                apply(job, &tables.collect::<Result<Vec<_>, _>>()?)
            }
        },
        (Action::Drop, Some(_)) => Ok(None),
        (Action::Apply | Action::Hold, Some(_)) => Err(Status::failed_precondition(
            "a round that holds its gradients must be followed by a Commit",
        )),
        (Action::Commit(_) | Action::Drop, None) => {
            Err(Status::failed_precondition("no gradients are held"))
        }
    }
}

fn apply(job: &Arc<Lease>, tables: &[Merged]) -> Result<MaybeHeld, Status> {
    for merged in tables {
        merged.entry.begin_step(job)?;
    }
    tables.iter().try_for_each(update).map(|()| None)
}

fn update(merged: &Merged) -> Result<(), Status> {
    let _span = span(Track::Shard, format_args!("update {}", merged.entry.name()));
    let mut table = merged.entry.table.write();
    let updated =
        table.update_adjusted(&merged.optimizer.into(), merged.adjustment, merged.pieces());
    updated.map_err(|error| merged.entry.failed(error))
}

fn scaled(merged: &Merged, scale: f32) -> Result<Merged, Status> {
    let mut scaled = merged.clone();
    scaled.adjustment = merged.adjustment.scaled(scale);
    for (_, values) in &mut scaled.blocks {
        *values = values.iter().map(|value| value * scale).collect::<Vec<f32>>().into();
    }
    scaled.checked()
}

/// Why a memory cap forbids this step, if one does. Otherwise, no disk can fail it any more.
fn refusal(tables: &[Merged]) -> Result<Option<String>, Status> {
    for merged in tables.iter().filter(|merged| merged.sweeps()) {
        merged.entry.check_pass(&merged.entry.table.read())?;
    }
    let mut reserved = 0;
    for merged in tables.iter().filter(|merged| merged.entry.may_refuse) {
        let table = merged.entry.table.read();
        let growth = table.growth(merged.pieces().map(|(ids, _)| ids), true);
        let growth = growth.map_err(|why| merged.entry.failed(why))?;
        let growth =
            if merged.sweeps() { growth.max(table.bytes_of_unstored_rows()) } else { growth };
        if let Some(why) = table.refusal(growth, reserved) {
            return Ok(Some(why));
        }
        reserved += growth;
        table
            .prepare(merged.pieces().map(|(ids, _)| ids))
            .map_err(|why| merged.entry.failed(why))?;
    }
    Ok(None)
}

fn norms(merged: &Merged) -> Result<Vec<Norms>, Status> {
    let norms = merged.entry.table.read().gradient_norms(merged.adjustment, merged.pieces());
    norms.map_err(|why| merged.entry.failed(why))
}
