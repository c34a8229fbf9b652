//! Keeps readers that have no map from a copy that the job has gone on without.

use tonic::Status;

use crate::proto::{GetStandingRequest, Standing};
use crate::shard::Shard;

/// Refuses unless each of the tables is known to be the newest copy.
pub(super) async fn check(shard: &Shard, tables: Vec<&str>) -> Result<(), Status> {
    for entry in tables.into_iter().filter_map(|name| shard.catalog.find(name).ok()) {
        let name = entry.name();
        let own = *entry.standing.lock();
        let job = own.job.filter(|_| !own.known.is_alone).and_then(|it| shard.jobs.get(it.job));
        if let Some(pair) = job.and_then(|job| job.pair.clone()) {
            let other = pair.call(None, &GetStandingRequest { table: name.to_owned() }).await;
            let other = other.map_err(|_| {
                Status::failed_precondition(format!(
                    "the other copy of table {name:?} cannot be reached, and may be newer; try again"
                ))
            })?;
            let mut own = entry.standing.lock();
            own.known.is_fenced |= other.rank() > own.known.term;
        }
        if let Standing { is_fenced: true, .. } = entry.standing.lock().known {
            return Err(Status::failed_precondition(format!(
                "this copy of table {name:?} may be out of date; start all servers, and \
                 `rowferry tables list` says what to do"
            )));
        }
    }
    Ok(())
}
