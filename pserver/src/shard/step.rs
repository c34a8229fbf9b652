//! The end of a round: its gradients are applied, held, or dropped.

use std::ops::Range;
use std::sync::Arc;

use rowferry_kernels::Executor;
use rowferry_timeline::{Track, span};
use tonic::Status;

use super::lease::Lease;
use super::merge::{Merged, merge_all};
use super::requests::{Delivery, Intent};
use crate::placement::partition_of;

/// Merged gradients that wait for the next round to commit or drop them.
pub(super) struct Staged {
    tables: Vec<Merged>,
    pub squared_norms: Vec<f64>,
    pub refusal: Option<String>,
}

/// What a round leaves behind.
pub(super) type Held = Option<Arc<Staged>>;

/// Closes one round of `job` on a shard that owns `partitions`. `sends` is each worker's parts.
pub(super) fn close(
    job: &Arc<Lease>,
    partitions: Range<usize>,
    executor: &Executor,
    held: Held,
    sends: Vec<Vec<Delivery>>,
) -> Result<Held, Status> {
    let intents: Vec<Intent> =
        sends.iter().filter_map(|parts| Some(parts.last()?.intent)).collect();
    if let Some(other) = intents.iter().position(|intent| *intent != intents[0]) {
        return Err(Status::invalid_argument(format!(
            "rank 0 ends the step with {:?}, but rank {other} with {:?}; all ranks must do the same",
            intents[0], intents[other]
        )));
    }
    match (intents[0], held) {
        (Intent::Apply, None) => {
            let tables = merge_all(sends, executor)?;
            refusal(&tables)
                .map_or_else(|| apply(job, &tables), |why| Err(Status::resource_exhausted(why)))
        }
        (Intent::Hold, None) => {
            let tables = merge_all(sends, executor)?;
            let (squared_norms, refusal) = (squared_norms(&tables, partitions), refusal(&tables));
            Ok(Some(Arc::new(Staged { tables, squared_norms, refusal })))
        }
        (Intent::Commit(scale), Some(staged)) => match &staged.refusal {
            Some(why) => Err(Status::resource_exhausted(why)),
            None if scale == 1.0 => apply(job, &staged.tables),
            None => apply(
                job,
                &staged
                    .tables
                    .iter()
                    .map(|table| scaled(table, scale))
                    .collect::<Result<Vec<_>, _>>()?,
            ),
        },
        (Intent::Drop, Some(_)) => Ok(None),
        (Intent::Apply | Intent::Hold, Some(_)) => Err(Status::failed_precondition(
            "a round that holds its gradients must be followed by a Commit",
        )),
        (Intent::Commit(_) | Intent::Drop, None) => {
            Err(Status::failed_precondition("no gradients are held"))
        }
    }
}

fn apply(job: &Arc<Lease>, tables: &[Merged]) -> Result<Held, Status> {
    tables.iter().try_for_each(|merged| merged.entry.begin_step(job))?;
    for merged in tables {
        let _span = span(Track::Shard, format_args!("update {}", merged.entry.spec.name()));
        let updated = merged.entry.table.write().update(&merged.optimizer, merged.pieces());
        updated.map_err(|error| merged.entry.cannot_grow(error))?;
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
fn refusal(tables: &[Merged]) -> Option<String> {
    let mut promised = 0;
    tables.iter().filter(|merged| merged.entry.may_refuse).find_map(|merged| {
        let table = merged.entry.table.read();
        let growth = table.growth(merged.pieces().map(|(ids, _)| ids), true);
        promised += growth;
        table.refusal(growth, promised - growth)
    })
}

/// One sum for each partition. A partition's rows come in the same order at any shard count, so
/// adding these up in order gives the same bits too.
fn squared_norms(tables: &[Merged], partitions: Range<usize>) -> Vec<f64> {
    let mut sums = vec![0.0; partitions.len()];
    for merged in tables {
        let rows = merged
            .pieces()
            .flat_map(|(ids, values)| ids.iter().zip(values.chunks(merged.entry.spec.width)));
        for (&id, row) in rows {
            let squares: f64 = row.iter().map(|&value| f64::from(value) * f64::from(value)).sum();
            sums[partition_of(id) - partitions.start] += squares;
        }
    }
    sums
}
