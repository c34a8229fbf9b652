//! Reading, updating and scanning a table's rows.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rowferry_kernels::{ABSENT, Executor, block_rows, initial_rows, scatter, update_rows};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::slot_cache::SlotCache;
use crate::budget::{Budget, MemoryCap, Pool, WhenFull};
use crate::file::{Layer, RowFile};
use crate::index::{HASHES, Index};
use crate::optimizer::Optimizer;
use crate::placement::PARTITIONS;
use crate::records::{Ageing, Records, absent_ids};
use crate::spec::Spec;
use crate::store::{MemoryStore, RowStore};

/// Each thread of an executor gets this many blocks of an update at a time.
const BLOCKS_PER_THREAD: usize = 32;
/// About the values on one page of a scan.
const PAGE_VALUES: usize = 1 << 18;
/// The most that a page takes.
pub const PAGE_BYTES: usize = 4 * PAGE_VALUES * size_of::<f32>();

/// What the tables of one shard share.
#[derive(Clone)]
pub struct Resources {
    pool: Arc<Pool>,
    /// Shares a pass over many rows.
    pub executor: Arc<Executor>,
    /// Makes a table's store, for records of so many values.
    pub new_store: Arc<dyn Fn(usize) -> Box<dyn RowStore> + Send + Sync>,
}

impl Resources {
    /// For tables in memory, which together stay under `cap`.
    pub fn new(cap: Option<MemoryCap>, executor: Arc<Executor>) -> Self {
        let pool = Arc::new(Pool { cap, ..Pool::default() });
        Self { pool, executor, new_store: Arc::new(|stride| Box::new(MemoryStore::new(stride))) }
    }
}

/// What a save wrote, for a repeat of its call.
pub struct Written {
    pub checkpoint: u64,
    pub base: Option<u64>,
    pub path: PathBuf,
    pub file: RowFile,
}

/// Some partitions of one table.
pub struct Table {
    pub(super) spec: Spec,
    /// Each row's weights, then its optimizer state.
    pub(super) rows: Records,
    /// How often each id that has no row yet was seen.
    pub(super) counts: Records,
    pub(super) partitions: Range<usize>,
    /// The last checkpoint, since which the records have noted their changes.
    pub(super) saved_as: Option<u64>,
    /// The last checkpoint that was published, with this shard's files in it and in its bases.
    pub(super) published: Option<(u64, Vec<Layer>)>,
    /// The last file written, until the next change. It may never become part of a checkpoint.
    pub written: Option<Written>,
    /// This shard's files in a whole checkpoint, after those in its bases, until the next change.
    pub checkpoint: Vec<Layer>,
    /// The rows that a cap has evicted.
    pub(super) evicted: u64,
    pub(super) budget: Budget,
    pub(super) resources: Resources,
    slot_cache: Mutex<SlotCache>,
    pub(super) steps: u64,
}

impl Table {
    /// An empty table. `spec` must have been [checked](Spec::checked).
    pub fn new(spec: Spec, partitions: Range<usize>, resources: Resources) -> Self {
        let own = spec.max_bytes.map(|bytes| MemoryCap {
            bytes: share_of_cap(bytes, &partitions),
            when_full: spec.when_full,
        });
        let budget = Budget { own, pool: resources.pool.clone() };
        let ageing = Ageing { max_age: spec.max_age, evicts: budget.has(WhenFull::Evict) };
        // A direct index costs memory and sweeps for every id, which suits no table that limits rows.
        let is_limited = spec.max_age.is_some() || ageing.evicts || budget.has(WhenFull::Refuse);
        let index = Index::new(partitions.clone(), spec.height.filter(|_| !is_limited));
        let counts_index = Index::new(partitions.clone(), None);
        Self {
            rows: Records::new((resources.new_store)(spec.stride()), spec.stride(), index, ageing),
            counts: Records::new(Box::new(MemoryStore::new(1)), 1, counts_index, ageing),
            spec,
            partitions,
            saved_as: None,
            published: None,
            written: None,
            checkpoint: Vec::new(),
            evicted: 0,
            budget,
            resources,
            slot_cache: Mutex::default(),
            steps: 0,
        }
    }

    /// Frees all rows and counts, and returns a second table that is empty too.
    pub fn empty(&mut self) -> Self {
        self.budget.refund(self.bytes(), self.counts.bytes());
        let fresh =
            |old: &Self| Self::new(old.spec.clone(), old.partitions.clone(), old.resources.clone());
        *self = fresh(self);
        fresh(self)
    }

    /// Whether a memory cap may refuse new rows.
    pub fn may_refuse(&self) -> bool {
        self.budget.has(WhenFull::Refuse)
    }

    /// Refuses to load far more rows than a cap allows. At another number of shards, a full table
    /// may be a little over on some.
    pub fn check_room_for(&self, rows: u64) -> Result<(), String> {
        let needed = rows.saturating_mul(self.rows.slot_bytes());
        let cap = self.budget.most(self.bytes());
        if (needed - needed / 8).saturating_sub(64 * self.rows.slot_bytes()) <= cap {
            return Ok(());
        }
        Err(format!(
            "table {:?} needs {needed} bytes on this shard, and the memory cap leaves {cap}; raise the cap",
            self.spec.name
        ))
    }

    /// The updates so far, also those that touched no row of this shard.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Whether nothing has happened to it that a load could lose.
    pub fn is_empty(&self) -> bool {
        self.steps == 0 && self.rows.len() + self.counts.len() == 0
    }

    /// The rows in memory, with those that have expired but are not yet reclaimed.
    pub fn stored_rows(&self) -> usize {
        self.rows.len()
    }

    /// The memory that caps count. It never shrinks: freed rows are kept for new ones.
    pub fn bytes(&self) -> u64 {
        self.rows.bytes() + self.counts.bytes()
    }

    /// Moves the table's own cap over all shards, if it has one. Memory that it holds already stays.
    pub fn move_cap(&mut self, bytes: u64) {
        if let Some(cap) = &mut self.budget.own {
            cap.bytes = share_of_cap(bytes, &self.partitions);
            self.spec.max_bytes = Some(bytes);
        }
    }

    pub(super) fn block_rows(&self) -> usize {
        block_rows(self.spec.width)
    }

    /// No file has the table as it is any more.
    pub(super) fn note_change(&mut self) {
        self.written = None;
        self.checkpoint.clear();
    }

    /// The weights of `ids`, in their order. An absent id reads as its initial value.
    pub fn read(&self, ids: &[u64]) -> io::Result<Vec<f32>> {
        self.read_for(0, ids)
    }

    /// Like `read`, for a `worker` whose gradients the next update will have.
    pub fn read_for(&self, worker: u32, ids: &[u64]) -> io::Result<Vec<f32>> {
        let width = self.spec.width;
        let found = Mutex::new(vec![0; ids.len()]);
        let failure = OnceLock::new();
        let weights = self.resources.executor.rows(ids.len(), width, |rows, part| {
            let ids = &ids[rows.clone()];
            let slots = self.rows.find(ids);
            let mut unwritten = Some(part);
            let outcome = self.rows.store.read(&slots, &mut |values, places| {
                let Some(part) = unwritten.take() else { return };
                let block = part.gathered(values, self.rows.stride, width, places);
                if slots.contains(&ABSENT) {
                    let (positions, absent) = absent_ids(ids, &slots);
                    scatter(&self.initial_weights(&absent), width, &positions, width, block);
                }
            });
            if let Err(error) = outcome {
                failure.get_or_init(|| error);
                if let Some(part) = unwritten {
                    part.zeroed();
                }
            }
            found.lock()[rows].copy_from_slice(&slots);
        });
        if let Some(error) = failure.into_inner() {
            return Err(error);
        }
        self.slot_cache.lock().insert(&self.rows, worker, ids, found.into_inner());
        Ok(weights)
    }

    /// For each id, whether it has a row.
    pub fn contains(&self, ids: &[u64]) -> Vec<bool> {
        self.rows.find(ids).into_iter().map(|slot| slot != ABSENT).collect()
    }

    pub(super) fn initial_weights(&self, ids: &[u64]) -> Vec<f32> {
        let Spec { distribution, seed, width, .. } = self.spec;
        let key = xxh3_64_with_seed(self.spec.origin.as_bytes(), seed);
        let mut weights = vec![0.0; ids.len() * width];
        initial_rows(distribution, key, ids, width, &mut weights);
        weights
    }

    /// One step: applies a merged gradient, given in pieces among which no id repeats.
    pub fn update<'a>(
        &mut self,
        optimizer: &Optimizer,
        pieces: impl Iterator<Item = (&'a [u64], &'a [f32])> + Clone,
    ) -> io::Result<()> {
        let Some(rule) = optimizer.at_step(self.steps + 1) else { return Ok(()) };
        self.note_change();
        let width = self.spec.width;
        let stride = self.rows.stride;
        let rows = self.block_rows();
        if self.budget.has(WhenFull::Evict) {
            // Otherwise an early block could evict a row that a later one updates.
            for ids in pieces.clone().flat_map(|(ids, _)| ids.chunks(rows)) {
                self.rows.touch(&self.rows.find(ids));
            }
        }
        // What a cap evicts must not depend on the number of threads.
        let executor = self.resources.executor.clone();
        let threads = executor.threads();
        let is_shared = threads > 1 && !self.budget.has(WhenFull::Evict);
        let stretch = if is_shared { rows * BLOCKS_PER_THREAD * threads } else { rows };
        let mut reads = self.slot_cache.get_mut().walk(&self.rows);
        for (ids, gradients) in
            pieces.flat_map(|(ids, values)| ids.chunks(stretch).zip(values.chunks(stretch * width)))
        {
            let cached = reads.next_slots(ids);
            let mut slots = cached.unwrap_or_else(|| self.rows.find_to_change(ids, &executor));
            for (ids, slots) in ids.chunks(rows).zip(slots.chunks_mut(rows)) {
                if slots.contains(&ABSENT) {
                    self.admit(ids, slots)?;
                }
                self.rows.touch(slots);
            }
            self.rows.store.write(&slots, &mut |values, places| {
                let apply = |gradients: &[f32], places: &[u32], values: &mut [f32]| {
                    update_rows(rule, values, stride, width, places, gradients)
                };
                executor.by_target((gradients, width), places, (values, stride), apply);
            })?;
        }
        self.steps += 1;
        self.rows.end_step();
        self.counts.end_step();
        Ok(())
    }

    /// Gives the distinct `ids` these weights and fresh optimizer state, whatever their counts.
    pub fn set(&mut self, ids: &[u64], weights: &[f32]) -> io::Result<()> {
        let width = self.spec.width;
        let rows = self.block_rows();
        for (ids, weights) in ids.chunks(rows).zip(weights.chunks(rows * width)) {
            // Deleting first frees the slots that the same ids then take again.
            self.delete(ids);
            let slots = self.create_rows(ids, weights)?;
            self.rows.touch(&slots);
            if slots.len() < ids.len() {
                let why = "its memory cap leaves no room, even after evicting";
                return Err(io::Error::new(io::ErrorKind::OutOfMemory, why));
            }
        }
        Ok(())
    }

    /// Gives the distinct `ids` this optimizer state. Their weights stay as they read now.
    pub fn set_state(&mut self, ids: &[u64], state: &[f32]) -> io::Result<()> {
        let width = self.spec.width;
        let stride = self.rows.stride;
        let rows = self.block_rows();
        for (ids, state) in ids.chunks(rows).zip(state.chunks(rows * (stride - width))) {
            self.set(ids, &self.read(ids)?)?;
            let slots = self.rows.find(ids);
            self.rows.store.write(&slots, &mut |values, places| {
                for (&place, state) in places.iter().zip(state.chunks(stride - width)) {
                    values[place as usize * stride..][width..stride].copy_from_slice(state);
                }
            })?;
        }
        Ok(())
    }

    /// Sets the step count that the optimizer's rule sees. Ages keep their own count, which a
    /// checkpoint does not store apart, so the two may differ only where ages do not matter.
    pub fn set_steps(&mut self, steps: u64) -> Result<(), String> {
        if self.rows.tracks_age() && steps != self.steps {
            let name = &self.spec.name;
            return Err(format!(
                "table {name:?} expires or evicts rows by its step count, so only a checkpoint can set that"
            ));
        }
        self.steps = steps;
        self.note_change();
        Ok(())
    }

    /// Forgets the rows and counts of the distinct `ids`.
    pub fn delete(&mut self, ids: &[u64]) {
        self.note_change();
        self.rows.forget(ids, &self.resources.executor);
        self.counts.forget(ids, &self.resources.executor);
    }

    /// One page of ids and weights, and the cursor of the next, which is 0 after the last.
    pub fn scan(&self, cursor: u64) -> io::Result<(Vec<u64>, Vec<f32>, u64)> {
        let width = self.spec.width;
        let records = PAGE_VALUES / (width + 2);
        let mut span = self.rows.span(cursor.min(HASHES - 1), records);
        let (mut ids, mut slots) = self.rows.entries_in(span.clone());
        // A direct index is walked in the order of the ids, which may all lie close together.
        while ids.len() > 4 * records && span.end - span.start > 1 {
            span.end = span.start + ((span.end - span.start) / (ids.len() / records) as u64).max(1);
            (ids, slots) = self.rows.entries_in(span.clone());
        }
        let mut weights = vec![0.0; ids.len() * width];
        self.rows.gather(&slots, width, &mut weights)?;
        Ok((ids, weights, span.end % HASHES))
    }
}

/// The part of a table's cap that falls to `partitions`.
fn share_of_cap(bytes: u64, partitions: &Range<usize>) -> u64 {
    (u128::from(bytes) * partitions.len() as u128 / PARTITIONS as u128) as u64
}
