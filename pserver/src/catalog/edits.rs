//! Calls that work on a table outside any round.

use std::sync::Arc;

use rowferry_kernels::{dedupe, scatter};
use rowferry_serialization::{Envelope, bytes_of};
use rowferry_tensor::DType;
use tonic::Status;

use super::entry::Entry;
use super::lease::Lease;
use super::ownership::Owner;
use super::requests::Assignment;
use crate::proto::{ContainsReply, ScanReply, SummarizeReply};

pub(crate) fn set(assignment: &Assignment, job: Option<&Arc<Lease>>) -> Result<(), Status> {
    let Assignment { entry, ids, values, width, is_state, is_initial, keeps_state, steps } =
        assignment;
    let (ids, index) = dedupe(ids);
    let mut distinct = vec![0.0; ids.len() * width];
    scatter(values, *width, &index, *width, &mut distinct);
    let mut table = entry.table.write();
    if entry.may_refuse {
        let growth =
            table.growth([&ids[..]].into_iter(), false).map_err(|why| entry.failed(why))?;
        if let Some(why) = table.refusal(growth, 0) {
            return Err(Status::resource_exhausted(why));
        }
    }
    if *is_state && table.steps() > 0 {
        let job = job.map_or(0, |job| job.caller.job);
        entry.check_may_replace(&table, Owner::new(job, job))?;
    }
    table.prepare([&ids[..]].into_iter()).map_err(|why| entry.failed(why))?;
    entry.begin_edit(&table, job, *is_initial)?;
    if let Some(steps) = *steps {
        table.set_steps(steps).map_err(Status::invalid_argument)?;
    }
    let outcome = match (is_state, keeps_state) {
        (true, _) => table.set_state(&ids, &distinct),
        (false, true) => table.set_weights(&ids, &distinct),
        (false, false) => table.set(&ids, &distinct),
    };
    table.end_change();
    outcome.map_err(|error| entry.failed(error))
}

pub(crate) fn delete(entry: &Entry, ids: &[u64], job: Option<&Arc<Lease>>) -> Result<(), Status> {
    let mut table = entry.table.write();
    entry.begin_edit(&table, job, false)?;
    let before = table.stored_rows();
    table.delete(&dedupe(ids).0);
    tracing::info!(table = ?entry.name(), rows = before - table.stored_rows(), "deleted rows");
    Ok(())
}

pub(crate) fn contains(entry: &Entry, ids: &[u64]) -> Result<ContainsReply, Status> {
    Ok(ContainsReply { has_row: entry.read()?.contains(ids) })
}

pub(crate) fn scan(entry: &Entry, cursor: u64) -> Result<ScanReply, Status> {
    let (ids, weights, cursor) = entry.read()?.scan(cursor).map_err(|why| entry.failed(why))?;
    let width = entry.spec.width;
    let rows = Envelope::rows(entry.name(), DType::F32, width, bytes_of(ids), bytes_of(weights));
    Ok(ScanReply { rows: Some(rows.map_err(|error| Status::internal(error.to_string()))?), cursor })
}

/// The lock is taken for a page at a time, so that steps and readers are not held up.
pub(crate) fn summarize(entry: &Entry) -> Result<SummarizeReply, Status> {
    let mut rows = 0;
    let mut digest = 0u128;
    let mut cursor = 0;
    loop {
        let (ids, weights, next) = entry.read()?.scan(cursor).map_err(|why| entry.failed(why))?;
        rows += ids.len() as u64;
        digest = digest.wrapping_add(entry.spec.digest(&ids, &weights));
        if next == 0 {
            let digest_high = (digest >> 64) as u64;
            return Ok(SummarizeReply { rows, digest_low: digest as u64, digest_high });
        }
        cursor = next;
    }
}
