//! The tables of a shard, by name.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rowferry_kernels::Crew;
use tonic::Status;

use crate::limits;
use crate::placement::{PARTITIONS, partitions_of, shard_of};
use crate::proto::{self, Position, WhenFull};
use crate::table::{Budget, MemoryCap, Pool, Spec, Table};

/// A table, with its declaration outside the lock so that requests can be checked without it.
pub(super) struct Entry {
    pub spec: Spec,
    pub table: RwLock<Table>,
    /// Held while a checkpoint replaces the rows.
    pub loading: Mutex<()>,
    /// Whether a memory cap may refuse a round.
    pub may_refuse: bool,
    pub position: Position,
}

impl Entry {
    pub(super) fn cannot_grow(&self, why: std::io::Error) -> Status {
        Status::resource_exhausted(format!("table {:?} cannot grow: {why}", self.spec.name()))
    }

    /// Refuses ids that this shard cannot hold.
    pub(super) fn check_ids(&self, ids: &[u64]) -> Result<(), Status> {
        if let Some(height) = self.spec.declared.height
            && let Some(&id) = ids.iter().find(|&&id| id >= height)
        {
            return Err(Status::out_of_range(out_of_range(self.spec.name(), id, height)));
        }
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

/// The message for an id past a table's height. A negative i64 is shown as such.
pub fn out_of_range(table: &str, id: u64, height: u64) -> String {
    format!("table {table:?} has ids 0 to {}, and no id {}", height - 1, id as i64)
}

pub(super) struct Catalog {
    pool: Arc<Pool>,
    pub crew: Arc<Crew>,
    /// With the job that gave it.
    position: Mutex<Option<(Position, u64)>>,
    entries: RwLock<BTreeMap<String, Arc<Entry>>>,
}

impl Catalog {
    pub(super) fn new(cap: Option<MemoryCap>, crew: Arc<Crew>) -> Self {
        let pool = Arc::new(Pool { cap, ..Pool::default() });
        Self { pool, crew, position: Mutex::default(), entries: RwLock::default() }
    }

    pub(super) fn position(&self) -> Option<Position> {
        self.position.lock().map(|(position, _)| position)
    }

    pub(super) fn partitions(&self) -> Range<usize> {
        self.position().map_or(0..0, |at| partitions_of(at.shard as usize, at.shards as usize))
    }

    pub(super) fn entries(&self) -> Vec<Arc<Entry>> {
        self.entries.read().values().cloned().collect()
    }

    pub(super) fn take_position(&self, wanted: Position, job: u64) -> Result<(), Status> {
        let Position { shard, shards } = wanted;
        if shard >= shards || shards as usize > PARTITIONS {
            return Err(Status::invalid_argument(format!(
                "there is no shard {shard} of {shards}; a job has 1 to {PARTITIONS} shards"
            )));
        }
        let has_tables = !self.entries.read().is_empty();
        let mut position = self.position.lock();
        // A job that failed to start, as with a mistyped list of servers, binds nobody.
        position.take_if(|(_, by)| *by != job && !has_tables);
        let (held, _) = position.get_or_insert((wanted, job));
        if *held != wanted {
            return Err(Status::failed_precondition(format!(
                "this server holds shard {} of {}, not shard {shard} of {shards}; list the same \
                 servers in the same order as the first job did",
                held.shard, held.shards
            )));
        }
        Ok(())
    }

    pub(super) fn declare(&self, declared: proto::Table) -> Result<Arc<Entry>, Status> {
        let spec = Spec::new(declared).map_err(Status::invalid_argument)?;
        let position = self.position().ok_or_else(|| {
            Status::failed_precondition("no job has joined this server; it may have been restarted")
        })?;
        let mut entries = self.entries.write();
        let partitions = partitions_of(position.shard as usize, position.shards as usize);
        let own = spec.declared.max_bytes.map(|bytes| MemoryCap {
            bytes: (u128::from(bytes) * partitions.len() as u128 / PARTITIONS as u128) as u64,
            when_full: spec.declared.when_full(),
        });
        if let Some(entry) = entries.get(spec.name()).cloned() {
            drop(entries);
            if let Some((old, new)) = entry.spec.difference(&spec) {
                return Err(Status::already_exists(format!(
                    "table {:?} exists with {old}, but was declared again with {new}; declare it \
                     alike everywhere, or give the new table another name",
                    spec.name()
                )));
            }
            own.into_iter().for_each(|cap| entry.table.write().move_cap(cap.bytes));
            return Ok(entry);
        }
        if entries.len() >= limits::TABLES {
            let most = limits::TABLES;
            return Err(Status::resource_exhausted(format!("a shard holds at most {most} tables")));
        }
        let budget = Budget { own, pool: self.pool.clone() };
        let may_refuse = budget.has(WhenFull::Refuse);
        let table = RwLock::new(Table::new(spec.clone(), partitions, budget, self.crew.clone()));
        tracing::info!(table = ?spec.name(), width = spec.width, "created a table");
        let entry =
            Arc::new(Entry { spec, table, loading: Mutex::default(), may_refuse, position });
        entries.insert(entry.spec.name().to_owned(), entry.clone());
        Ok(entry)
    }

    pub(super) fn find(&self, name: &str) -> Result<Arc<Entry>, Status> {
        self.entries.read().get(name).cloned().ok_or_else(|| {
            let name: String = name.chars().take(limits::NAME_BYTES).collect();
            Status::not_found(format!("there is no table {name:?}; a job must declare it first"))
        })
    }
}
