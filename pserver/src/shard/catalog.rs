//! The tables of a shard, by name.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use tonic::Status;

use crate::limits;
use crate::placement::{PARTITIONS, partitions_of, shard_of};
use crate::proto::{self, Position};
use crate::table::{Spec, Table};

/// A table, with its declaration outside the lock so that requests can be checked without it.
pub(super) struct Entry {
    pub spec: Spec,
    pub table: RwLock<Table>,
    position: Position,
}

impl Entry {
    /// Refuses ids that this shard cannot hold.
    pub(super) fn check_ids(&self, ids: &[u64]) -> Result<(), Status> {
        let (shard, shards) = (self.position.shard as usize, self.position.shards as usize);
        if shards > 1
            && let Some(&id) = ids.iter().find(|&&id| shard_of(id, shards) != shard)
        {
            let owner = shard_of(id, shards);
            return Err(Status::invalid_argument(format!(
                "id {id} belongs to shard {owner} of {shards}, but was sent to shard {shard}"
            )));
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Catalog {
    position: OnceLock<Position>,
    entries: RwLock<HashMap<String, Arc<Entry>>>,
}

impl Catalog {
    pub(super) fn take_position(&self, wanted: Position) -> Result<(), Status> {
        let Position { shard, shards } = wanted;
        if shard >= shards || shards as usize > PARTITIONS {
            return Err(Status::invalid_argument(format!(
                "there is no shard {shard} of {shards}; a job has 1 to {PARTITIONS} shards"
            )));
        }
        let held = self.position.get_or_init(|| wanted);
        if *held != wanted {
            return Err(Status::failed_precondition(format!(
                "this server holds shard {} of {}, not shard {shard} of {shards}; list the same \
                 servers in the same order as the first job did",
                held.shard, held.shards
            )));
        }
        Ok(())
    }

    pub(super) fn declare(&self, declared: proto::Table) -> Result<(), Status> {
        let spec = Spec::new(declared).map_err(Status::invalid_argument)?;
        let position = *self.position.get().ok_or_else(|| {
            Status::failed_precondition("no job has joined this server; it may have been restarted")
        })?;
        let mut entries = self.entries.write();
        if let Some(entry) = entries.get(spec.name()) {
            return entry.spec.difference(&spec).map(Status::already_exists).map_or(Ok(()), Err);
        }
        if entries.len() >= limits::TABLES {
            let most = limits::TABLES;
            return Err(Status::resource_exhausted(format!("a shard holds at most {most} tables")));
        }
        let partitions = partitions_of(position.shard as usize, position.shards as usize);
        let table = RwLock::new(Table::new(spec.clone(), partitions));
        entries.insert(spec.name().to_owned(), Arc::new(Entry { spec, table, position }));
        Ok(())
    }

    pub(super) fn find(&self, name: &str) -> Result<Arc<Entry>, Status> {
        self.entries.read().get(name).cloned().ok_or_else(|| {
            let name: String = name.chars().take(limits::NAME_BYTES).collect();
            Status::not_found(format!("there is no table {name:?}; a job must declare it first"))
        })
    }
}
