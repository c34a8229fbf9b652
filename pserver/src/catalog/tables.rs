//! The tables of a shard, by name.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use rowferry_table::{PARTITIONS, Resources, Table, partitions_of};
use tonic::Status;

use super::entry::Entry;
use super::lease::Lease;
use super::restored::DROPPED;
use crate::limits;
use crate::proto::{self, DescribeReply, Position, TableState};

pub(crate) struct Catalog {
    pub resources: Resources,
    /// Shared by rounds as they update their tables, so that a snapshot has each whole or not at all.
    pub applying: RwLock<()>,
    /// The tables of the server's second replica, if these are of its first.
    pub beside: Arc<OnceLock<Arc<Catalog>>>,
    /// With the job that gave it.
    position: Mutex<Option<(Position, u64)>>,
    entries: RwLock<BTreeMap<String, Arc<Entry>>>,
}

impl Catalog {
    pub(crate) fn new(resources: Resources) -> Self {
        Self {
            resources,
            applying: RwLock::default(),
            beside: Arc::default(),
            position: Mutex::default(),
            entries: RwLock::default(),
        }
    }

    pub(crate) fn position(&self) -> Option<Position> {
        self.position.lock().map(|(position, _)| position)
    }

    pub(crate) fn partitions(&self) -> Range<usize> {
        self.position().map_or(0..0, |at| partitions_of(at.shard as usize, at.shards as usize))
    }

    pub(crate) fn entries(&self) -> Vec<Arc<Entry>> {
        self.entries.read().values().cloned().collect()
    }

    /// It waits for the tables' locks.
    pub(crate) fn describe(&self) -> DescribeReply {
        let entries = self.entries();
        DescribeReply {
            position: self.position(),
            tables: entries.iter().map(|entry| entry.declared.lock().clone()).collect(),
            states: entries.iter().map(|entry| entry.state()).collect(),
            second: None,
        }
    }

    pub(crate) fn take_position(&self, wanted: Position, job: u64) -> Result<(), Status> {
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

    pub(crate) fn declare(&self, declared: proto::Table) -> Result<Arc<Entry>, Status> {
        self.declare_with(declared, |_| {})
    }

    /// `prepare` gets a new entry before anyone can find it.
    pub(crate) fn declare_with(
        &self,
        declared: proto::Table,
        prepare: impl FnOnce(&mut Entry),
    ) -> Result<Arc<Entry>, Status> {
        let spec = declared.to_spec().map_err(Status::invalid_argument)?;
        let position = self.position().ok_or_else(|| {
            Status::failed_precondition("no job has joined this server; it may have been restarted")
        })?;
        let mut entries = self.entries.write();
        let partitions = partitions_of(position.shard as usize, position.shards as usize);
        if let Some(entry) = entries.get(&spec.name).cloned() {
            if let Some((old, new)) = entry.spec.difference(&spec) {
                return Err(Status::already_exists(format!(
                    "table {:?} exists with {old}, but was declared again with {new}; declare it \
                     alike everywhere, give the new table another name, or remove the old one with \
                     `rowferry tables drop`",
                    spec.name
                )));
            }
            return Ok(entry);
        }
        if entries.len() >= limits::TABLES {
            let most = limits::TABLES;
            return Err(Status::resource_exhausted(format!("a shard holds at most {most} tables")));
        }
        self.resources.check(&spec).map_err(Status::invalid_argument)?;
        tracing::info!(table = ?spec.name, width = spec.width, "created a table");
        let table = Table::new(spec.clone(), partitions, self.resources.clone());
        let mut entry = Entry {
            may_refuse: table.may_refuse(),
            spec,
            declared: Mutex::new(declared),
            table: RwLock::new(table),
            loading: Mutex::default(),
            ownership: Mutex::default(),
            history: Mutex::default(),
            standing: Mutex::default(),
            restored: Mutex::default(),
            released_by: Mutex::default(),
            position,
            beside: self.beside.clone(),
        };
        prepare(&mut entry);
        Ok(entries.entry(entry.name().to_owned()).or_insert(Arc::new(entry)).clone())
    }

    /// Removes a table that no live job but `job` holds, and says what it was.
    pub(crate) fn remove(
        &self,
        entry: &Entry,
        job: Option<&Arc<Lease>>,
    ) -> Result<TableState, Status> {
        let _no_load = entry.loading.lock();
        let state = entry.state();
        entry.begin_change(job)?;
        if let Some(restored) = &*entry.restored.lock() {
            restored.mark(DROPPED)?;
        }
        self.entries.write().retain(|_, listed| !std::ptr::eq(&**listed, entry));
        entry.table.write().empty();
        let saved_in = state.saved_in.as_deref().unwrap_or("no checkpoint");
        if job.is_some() {
            tracing::info!(table = ?entry.name(), rows = state.rows, ?saved_in, "its job dropped a table");
        } else {
            tracing::warn!(table = ?entry.name(), rows = state.rows, ?saved_in, "dropped a table");
        }
        Ok(state)
    }

    pub(crate) fn find(&self, name: &str) -> Result<Arc<Entry>, Status> {
        self.entries.read().get(name).cloned().ok_or_else(|| {
            let name: String = name.chars().take(limits::NAME_BYTES).collect();
            Status::not_found(format!("there is no table {name:?}; a job must declare it first"))
        })
    }
}
