//! A table, and reading its rows.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

use parking_lot::Mutex;
use rowferry_kernels::{
    ABSENT, Drift, block_rows, catch_up_rows, gather, read_caught_up, scale, scatter,
};

use super::passes::Norms;
use super::slot_cache::SlotCache;
use crate::budget::{Budget, MemoryCap, WhenFull};
use crate::file::{Layer, RowFile};
use crate::history::History;
use crate::index::Index;
use crate::records::{Ageing, Records, absent_ids};
use crate::resources::{Resources, share_of_cap};
use crate::spec::Spec;
use crate::spill::SpillStore;
use crate::store::MemoryStore;

/// About the values on one page of a scan.
const PAGE_VALUES: usize = 1 << 18;
/// The most that a page takes.
pub const PAGE_BYTES: usize = 4 * PAGE_VALUES * size_of::<f32>();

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
    pub(super) slot_cache: Mutex<SlotCache>,
    pub(super) history: History,
    /// Of the weights, until the next change. Every rank asks for them.
    pub(super) norms: Mutex<Option<Vec<Norms>>>,
    pub(super) steps: u64,
}

impl Table {
    /// An empty table. `spec` must have been [checked](Spec::checked).
    pub fn new(spec: Spec, partitions: Range<usize>, resources: Resources) -> Self {
        let own = spec.max_bytes.filter(|_| spec.when_full != WhenFull::Spill).map(|bytes| {
            MemoryCap { bytes: share_of_cap(bytes, &partitions), when_full: spec.when_full }
        });
        let budget = Budget { own, pool: resources.pool.clone() };
        let ageing = Ageing { max_age: spec.max_age, evicts: budget.has(WhenFull::Evict) };
        // A direct index costs memory and sweeps for every id, which suits no table that limits rows.
        let is_limited = spec.max_age.is_some() || ageing.evicts || budget.has(WhenFull::Refuse);
        let spill_pool = resources.spill_pool(&spec, &partitions);
        // With 4 bytes for each id, it may take a quarter of a cap that spills.
        let fits = |&height: &u64| {
            spill_pool
                .as_ref()
                .is_none_or(|pool| share_of_cap(height, &partitions) <= pool.cap() / 16)
        };
        let index =
            Index::new(partitions.clone(), spec.height.filter(|_| !is_limited).filter(fits));
        let stride = spec.stride();
        let rows = match spill_pool {
            Some(pool) => Records::spilling(SpillStore::new(pool, stride), stride, index, ageing),
            None => Records::new((resources.new_store)(stride), stride, index, ageing),
        };
        let counts_index = Index::new(partitions.clone(), None);
        Self {
            rows,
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
            history: History::starting_from(Drift::NONE),
            norms: Mutex::default(),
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

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Lets forked children read the rows, until the next change. Otherwise they lack the memory.
    pub fn show_to_forks(&self) {
        self.rows.index.show_to_forks();
        self.rows.store.show_to_forks();
        self.rows.touched.show_to_forks();
    }

    /// Whether a memory cap, or a disk, may refuse a step.
    pub fn may_refuse(&self) -> bool {
        self.budget.has(WhenFull::Refuse) || self.rows.spill.is_some()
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

    /// The rows that are stored, with those that have expired but are not yet reclaimed.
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
        } else if let Some(spill) =
            self.rows.spill.as_ref().filter(|_| !self.resources.spills_all())
        {
            spill.pool.move_cap(share_of_cap(bytes, &self.partitions));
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
        *self.norms.get_mut() = None;
    }

    /// The weights of `ids`, in their order. An absent id reads as its initial value.
    pub fn read(&self, ids: &[u64]) -> io::Result<Vec<f32>> {
        self.read_for(0, ids)
    }

    /// Like `read`, for a `worker` whose gradients the next update will have.
    pub fn read_for(&self, worker: u32, ids: &[u64]) -> io::Result<Vec<f32>> {
        self.fetch(ids);
        let (weights, slots) = self.read_uncached(ids)?;
        self.slot_cache.lock().insert(&self.rows, worker, ids, slots);
        Ok(weights)
    }

    /// Like `read`, and for each id whether it has a row.
    pub fn read_and_find(&self, ids: &[u64]) -> io::Result<(Vec<f32>, Vec<bool>)> {
        self.fetch(ids);
        let (weights, slots) = self.read_uncached(ids)?;
        Ok((weights, slots.into_iter().map(|slot| slot != ABSENT).collect()))
    }

    /// The weights, and the slots that they were found in.
    pub(super) fn read_uncached(&self, ids: &[u64]) -> io::Result<(Vec<f32>, Vec<u32>)> {
        let width = self.spec.width;
        let found = Mutex::new(vec![0; ids.len()]);
        let failure = OnceLock::new();
        let weights = self.resources.executor.rows(ids.len(), width, |rows, part| {
            let ids = &ids[rows.clone()];
            let slots = self.rows.find(ids);
            let mut unwritten = Some(part);
            let outcome = self.rows.store.read(&slots, &mut |values, places| {
                let Some(part) = unwritten.take() else { return };
                let block = if self.history.len() == 0 {
                    part.gathered(values, self.rows.stride, width, places)
                } else {
                    let block = part.zeroed();
                    self.copy_weights(values, places, block);
                    block
                };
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
        Ok((weights, found.into_inner()))
    }

    /// For each id, whether it has a row.
    pub fn contains(&self, ids: &[u64]) -> Vec<bool> {
        self.rows.find(ids).into_iter().map(|slot| slot != ABSENT).collect()
    }

    /// The weights of ids that have no row.
    pub(super) fn initial_weights(&self, ids: &[u64]) -> Vec<f32> {
        let mut weights = self.spec.drawn_weights(ids);
        let factor = self.unstored_drift().ww as f32;
        if factor != 1.0 {
            scale(&mut weights, factor);
        }
        weights
    }

    /// With a height, all rows exist from the start, stored or not. Without, each from its first update.
    pub(super) fn unstored_drift(&self) -> Drift {
        if self.spec.height.is_some() { self.history.whole() } else { Drift::NONE }
    }

    /// Writes the present weights of the records at `places` to `out`, and skips `ABSENT`.
    fn copy_weights(&self, values: &[f32], places: &[u32], out: &mut [f32]) {
        let (width, stride) = (self.spec.width, self.rows.stride);
        if self.history.len() == 0 {
            return gather(values, stride, width, places, out);
        }
        read_caught_up(&|stamp| self.history.gap(stamp), (values, stride), width, places, out);
    }

    /// The optimizer's state of `ids`, in their order.
    pub fn read_state(&self, ids: &[u64]) -> io::Result<Vec<f32>> {
        let (width, stride) = (self.spec.width, self.rows.stride);
        let mut state = Vec::with_capacity(ids.len() * self.spec.state_width());
        for ids in ids.chunks(self.block_rows()) {
            let mut records = self.new_records(ids);
            self.rows.gather(&self.rows.find(ids), stride, &mut records)?;
            if self.history.len() > 0 {
                let places: Vec<u32> = (0..ids.len() as u32).collect();
                let gap = |stamp| self.history.gap(stamp);
                catch_up_rows(&gap, (&mut records, stride), width, &places, 0.0);
            }
            for record in records.chunks(stride) {
                state.extend_from_slice(&record[width..][..self.spec.state_width()]);
            }
        }
        Ok(state)
    }

    /// One page of ids and weights, and the cursor of the next, which is 0 after the last.
    pub fn scan(&self, cursor: u64) -> io::Result<(Vec<u64>, Vec<f32>, u64)> {
        let width = self.spec.width;
        let (entries, next) = self.rows.page(cursor, PAGE_VALUES / (width + 2));
        let unexpired = entries.into_iter().filter(|&(_, slot)| !self.rows.has_expired(slot));
        let (ids, slots): (Vec<u64>, Vec<u32>) = unexpired.unzip();
        let mut weights = vec![0.0; ids.len() * width];
        self.rows
            .store
            .read(&slots, &mut |values, places| self.copy_weights(values, places, &mut weights))?;
        Ok((ids, weights, next))
    }
}
