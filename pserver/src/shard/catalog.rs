//! The tables of a shard, by name.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rowferry_kernels::Executor;
use tonic::Status;

use super::entry::{Entry, share_of_cap};
use crate::limits;
use crate::placement::{PARTITIONS, partitions_of};
use crate::proto::{self, Position, TableState, WhenFull};
use crate::table::{Budget, MemoryCap, Pool, Spec, Table};

pub(super) struct Catalog {
    pool: Arc<Pool>,
    pub executor: Arc<Executor>,
    /// Shared by rounds as they update their tables, so that a snapshot has each whole or not at all.
    pub applying: RwLock<()>,
    /// With the job that gave it.
    position: Mutex<Option<(Position, u64)>>,
    entries: RwLock<BTreeMap<String, Arc<Entry>>>,
}

impl Catalog {
    pub(super) fn new(cap: Option<MemoryCap>, executor: Arc<Executor>) -> Self {
        let pool = Arc::new(Pool { cap, ..Pool::default() });
        let (applying, position, entries) = Default::default();
        Self { pool, executor, applying, position, entries }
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
        if let Some(entry) = entries.get(spec.name()).cloned() {
            if let Some((old, new)) = entry.spec.difference(&spec) {
                return Err(Status::already_exists(format!(
                    "table {:?} exists with {old}, but was declared again with {new}; declare it \
                     alike everywhere, give the new table another name, or remove the old one with \
                     `rowferry tables drop`",
                    spec.name()
                )));
            }
            return Ok(entry);
        }
        if entries.len() >= limits::TABLES {
            let most = limits::TABLES;
            return Err(Status::resource_exhausted(format!("a shard holds at most {most} tables")));
        }
        let own = spec.declared.max_bytes.map(|bytes| MemoryCap {
            bytes: share_of_cap(bytes, position),
            when_full: spec.declared.when_full(),
        });
        let budget = Budget { own, pool: self.pool.clone() };
        let may_refuse = budget.has(WhenFull::Refuse);
        let table =
            RwLock::new(Table::new(spec.clone(), partitions, budget, self.executor.clone()));
        tracing::info!(table = ?spec.name(), width = spec.width, "created a table");
        let (loading, ownership, history, restored) = Default::default();
        let max_bytes = Mutex::new(spec.declared.max_bytes);
        let entry = Entry {
            spec,
            table,
            loading,
            ownership,
            max_bytes,
            history,
            restored,
            may_refuse,
            position,
        };
        Ok(entries.entry(entry.name().to_owned()).or_insert(Arc::new(entry)).clone())
    }

    /// Removes a table that no live job holds, and says what it was.
    pub(super) fn remove(&self, entry: &Entry) -> Result<TableState, Status> {
        let _no_load = entry.loading.lock();
        let state = entry.state();
        entry.begin_change(None)?;
        if let Some(restored) = &*entry.restored.lock() {
            restored.note_drop()?;
        }
        self.entries.write().retain(|_, listed| !std::ptr::eq(&**listed, entry));
        entry.table.write().empty();
        let saved_in = state.saved_in.as_deref().unwrap_or("no checkpoint");
        tracing::warn!(table = ?entry.name(), rows = state.rows, ?saved_in, "dropped a table");
        Ok(state)
    }

    pub(super) fn find(&self, name: &str) -> Result<Arc<Entry>, Status> {
        self.entries.read().get(name).cloned().ok_or_else(|| {
            let name: String = name.chars().take(limits::NAME_BYTES).collect();
            Status::not_found(format!("there is no table {name:?}; a job must declare it first"))
        })
    }
}
