//! The end of a round: its gradients are applied, held, or dropped.

use std::ops::Range;
use std::sync::Arc;

use rowferry_table::partition_of;
use rowferry_timeline::{Track, span};
use tonic::Status;

use super::merge::{Merged, merge_all};
use crate::catalog::requests::{Action, SendPart};
use crate::catalog::{Catalog, Lease};
use crate::limits;

/// Merged gradients that wait for the next round to commit or drop them.
pub(crate) struct Held {
    tables: Vec<Merged>,
    pub squared_norms: Vec<f64>,
    pub refusal: Option<String>,
}

/// What a round leaves behind.
pub(crate) type MaybeHeld = Option<Arc<Held>>;

/// About how many values closing a round has to go through for `part`.
pub(crate) fn cost(part: &SendPart) -> usize {
    match part.action {
        // What is held is not known here, and may be much.
        Action::Commit(_) => limits::MESSAGE_BYTES,
        _ => part.gradients.iter().map(|gradients| gradients.values.len()).sum(),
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
            "rank 0 ends the step with {:?}, but rank {other} with {:?}; all ranks must do the same",
            actions[0], actions[other]
        )));
    }
    match (actions[0], held) {
        (Action::Apply, None) => {
            let tables = merge_all(sends, executor)?;
            if let Some(why) = refusal(&tables)? {
                return Err(Status::resource_exhausted(why));
            }
            apply(job, &tables)
        }
        (Action::Hold, None) => {
            let tables = merge_all(sends, executor)?;
            let squared_norms = squared_norms(&tables, catalog.partitions());
            let refusal = refusal(&tables)?;
            Ok(Some(Arc::new(Held { tables, squared_norms, refusal })))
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
    for merged in tables {
        let _span = span(Track::Shard, format_args!("update {}", merged.entry.name()));
        let updated = merged.entry.table.write().update(&merged.optimizer.into(), merged.pieces());
        updated.map_err(|error| merged.entry.failed(error))?;
    }
    Ok(None)
}

fn scaled(merged: &Merged, scale: f32) -> Result<Merged, Status> {
    let mut scaled = merged.clone();
    for (_, values) in &mut scaled.blocks {
        *values = values.iter().map(|value| value * scale).collect::<Vec<f32>>().into();
    }
    scaled.checked()
}

/// Why a memory cap forbids this step, if one does.
fn refusal(tables: &[Merged]) -> Result<Option<String>, Status> {
    let mut reserved = 0;
    for merged in tables.iter().filter(|merged| merged.entry.may_refuse) {
        let table = merged.entry.table.read();
        let growth = table.growth(merged.pieces().map(|(ids, _)| ids), true);
        let growth = growth.map_err(|why| merged.entry.failed(why))?;
        if let Some(why) = table.refusal(growth, reserved) {
            return Ok(Some(why));
        }
        reserved += growth;
    }
    Ok(None)
}

/// One sum for each partition. A partition's rows come in the same order at any shard count, so
/// adding these up in order gives the same bits too.
fn squared_norms(tables: &[Merged], partitions: Range<usize>) -> Vec<f64> {
    let mut sums = vec![0.0; partitions.len()];
    for merged in tables {
        let width = merged.entry.spec.width;
        let rows = merged.pieces().flat_map(|(ids, values)| ids.iter().zip(values.chunks(width)));
        for (&id, row) in rows {
            let squares: f64 = row.iter().map(|&value| f64::from(value) * f64::from(value)).sum();
            sums[partition_of(id) - partitions.start] += squares;
        }
    }
    sums
}
