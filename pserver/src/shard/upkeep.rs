//! Calls that work on a table outside any round.

use rowferry_kernels::scatter;
use rowferry_serialization::{Envelope, bytes_of};
use rowferry_tensor::DType;
use tonic::Status;

use super::catalog::Entry;
use super::merge::dedupe;
use crate::proto::{ScanReply, SummarizeReply};

pub(super) fn set(entry: &Entry, ids: &[u64], values: &[f32]) -> Result<(), Status> {
    let ((ids, index), width) = (dedupe(ids), entry.spec.width);
    let mut weights = vec![0.0; ids.len() * width];
    scatter(values, width, &index, width, &mut weights);
    let mut table = entry.table.write();
    if entry.may_refuse
        && let Some(why) = table.refusal(table.growth([&ids[..]].into_iter(), false), 0)
    {
        return Err(Status::resource_exhausted(why));
    }
    table.set(&ids, &weights).map_err(|error| entry.cannot_grow(error))
}

pub(super) fn delete(entry: &Entry, ids: &[u64]) {
    entry.table.write().delete(&dedupe(ids).0);
}

pub(super) fn scan(entry: &Entry, cursor: u64) -> Result<ScanReply, Status> {
    let (ids, weights, cursor) = entry.table.read().scan(cursor);
    let rows = Envelope::rows(
        entry.spec.name(),
        DType::F32,
        entry.spec.width,
        bytes_of(ids),
        bytes_of(weights),
    );
    Ok(ScanReply { rows: Some(rows.map_err(|error| Status::internal(error.to_string()))?), cursor })
}

pub(super) fn summarize(entry: &Entry) -> SummarizeReply {
    let (rows, digest) = entry.table.read().summary();
    SummarizeReply { rows, digest_low: digest as u64, digest_high: (digest >> 64) as u64 }
}
