//! One shard of one table.

mod admission;
mod budget;
mod file;
mod index;
mod pages;
mod recall;
mod spec;
mod store;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use admission::absent_ids;
pub use budget::MemoryCap;
pub(crate) use budget::{Budget, Pool};
pub(crate) use file::{Copies, Source, Written, is_in_place};
use index::{HASHES, Index};
pub(crate) use pages::Pages;
use parking_lot::Mutex;
use recall::Recall;
use rowferry_kernels::{ABSENT, Executor, block_rows, gather, initial_rows, scatter, update_rows};
pub(crate) use spec::Spec;
use store::{Ageing, Store};

use crate::proto::{self, Optimizer, WhenFull};
use crate::rule;

/// Each thread of an executor gets this many blocks of an update at a time.
const BLOCKS_PER_THREAD: usize = 32;
/// About the values on one page of a scan.
const PAGE_VALUES: usize = 1 << 18;
/// The most that a page takes.
pub(crate) const PAGE_BYTES: usize = 4 * PAGE_VALUES * size_of::<f32>();

pub(crate) struct Table {
    spec: Spec,
    /// Each row's weights, then its optimizer state.
    rows: Store,
    /// How often each id that has no row yet was seen.
    counts: Store,
    partitions: Range<usize>,
    /// The last checkpoint, since which the stores have noted their changes.
    saved_as: Option<u64>,
    /// The last checkpoint that was published, with this shard's files in it and in its bases.
    published: Option<(u64, Vec<proto::Layer>)>,
    /// Forgotten at every change.
    pub copies: Copies,
    /// The rows that a cap has evicted.
    evicted: u64,
    budget: Budget,
    executor: Arc<Executor>,
    recall: Mutex<Recall>,
    /// The updates so far, also those that touched no row of this shard.
    steps: u64,
}

impl Table {
    pub(crate) fn new(
        spec: Spec,
        partitions: Range<usize>,
        budget: Budget,
        executor: Arc<Executor>,
    ) -> Self {
        let proto::Table { height, max_age, .. } = spec.declared;
        let ageing = Ageing { max_age, evicts: budget.has(WhenFull::Evict) };
        // A direct index costs memory and sweeps for every id, which suits no table that limits rows.
        let is_limited = max_age.is_some() || ageing.evicts || budget.has(WhenFull::Refuse);
        let index = Index::new(partitions.clone(), height.filter(|_| !is_limited));
        let rows = Store::new(spec.stride, index, ageing);
        let counts = Store::new(1, Index::new(partitions.clone(), None), ageing);
        Self {
            spec,
            rows,
            counts,
            partitions,
            saved_as: None,
            published: None,
            copies: Copies::default(),
            evicted: 0,
            budget,
            executor,
            recall: Mutex::default(),
            steps: 0,
        }
    }

    /// Frees all rows and counts, and returns a second table that is empty too.
    pub(crate) fn empty(&mut self) -> Self {
        self.budget.refund(self.bytes(), self.counts.bytes());
        let Self { spec, partitions, budget, executor, .. } = &*self;
        let fresh =
            || Self::new(spec.clone(), partitions.clone(), budget.clone(), executor.clone());
        let second;
        (*self, second) = (fresh(), fresh());
        second
    }

    /// Refuses to load far more rows than a cap allows. At another number of shards, a full table
    /// may be a little over on some.
    pub(crate) fn check_room_for(&self, rows: u64) -> Result<(), String> {
        let (needed, cap) =
            (rows.saturating_mul(self.rows.slot_bytes()), self.budget.most(self.bytes()));
        if (needed - needed / 8).saturating_sub(64 * self.rows.slot_bytes()) <= cap {
            return Ok(());
        }
        Err(format!(
            "table {:?} needs {needed} bytes on this shard, and the memory cap leaves {cap}; raise the cap",
            self.spec.name()
        ))
    }

    pub(crate) fn steps(&self) -> u64 {
        self.steps
    }

    /// Whether nothing has happened to it that a load could lose.
    pub(crate) fn is_empty(&self) -> bool {
        self.steps == 0 && self.rows.len() + self.counts.len() == 0
    }

    /// The rows in memory, with those that have expired but are not yet reclaimed.
    pub(crate) fn stored_rows(&self) -> usize {
        self.rows.len()
    }

    /// The memory that caps count. It never shrinks: freed rows are kept for new ones.
    pub(crate) fn bytes(&self) -> u64 {
        self.rows.bytes() + self.counts.bytes()
    }

    /// Moves the table's own cap, if it has one. Memory that it holds already stays.
    pub(crate) fn move_cap(&mut self, bytes: u64) {
        self.budget.own.iter_mut().for_each(|cap| cap.bytes = bytes);
    }

    fn block_rows(&self) -> usize {
        block_rows(self.spec.width)
    }

    /// The weights of `ids`, in their order. An absent id reads as its initial value.
    pub(crate) fn read(&self, ids: &[u64]) -> Vec<f32> {
        let Spec { width, stride, .. } = self.spec;
        let found = Mutex::new(vec![0; ids.len()]);
        let values = self.executor.rows(ids.len(), width, |rows, part| {
            let (ids, slots) = (&ids[rows.clone()], self.rows.find(&ids[rows.clone()]));
            let block = part.gathered(&self.rows.slab, stride, width, &slots);
            if slots.contains(&ABSENT) {
                let (positions, absent) = absent_ids(ids, &slots);
                scatter(&self.initial_weights(&absent), width, &positions, width, block);
            }
            found.lock()[rows].copy_from_slice(&slots);
        });
        self.recall.lock().remember(&self.rows, ids, found.into_inner());
        values
    }

    fn initial_weights(&self, ids: &[u64]) -> Vec<f32> {
        let Spec { distribution, key, width, .. } = self.spec;
        let mut weights = vec![0.0; ids.len() * width];
        initial_rows(distribution, key, ids, width, &mut weights);
        weights
    }

    /// One step: applies a merged gradient, given in pieces among which no id repeats.
    pub(crate) fn update<'a>(
        &mut self,
        optimizer: &Optimizer,
        pieces: impl Iterator<Item = (&'a [u64], &'a [f32])> + Clone,
    ) -> io::Result<()> {
        let Some(rule) = rule::at_step(optimizer, self.steps + 1) else { return Ok(()) };
        self.copies = Copies::default();
        let (width, stride, rows) = (self.spec.width, self.spec.stride, self.block_rows());
        if self.budget.has(WhenFull::Evict) {
            // Otherwise an early block could evict a row that a later one updates.
            for ids in pieces.clone().flat_map(|(ids, _)| ids.chunks(rows)) {
                self.rows.touch(&self.rows.find(ids));
            }
        }
        // What a cap evicts must not depend on the number of threads.
        let is_shared = self.executor.threads() > 1 && !self.budget.has(WhenFull::Evict);
        let stretch =
            if is_shared { rows * BLOCKS_PER_THREAD * self.executor.threads() } else { rows };
        let mut recall = std::mem::take(self.recall.get_mut());
        for (ids, gradients) in
            pieces.flat_map(|(ids, values)| ids.chunks(stretch).zip(values.chunks(stretch * width)))
        {
            let recalled = recall.next_slots(&self.rows, ids);
            let mut slots =
                recalled.unwrap_or_else(|| self.rows.find_to_change(ids, &self.executor));
            for (ids, slots) in ids.chunks(rows).zip(slots.chunks_mut(rows)) {
                if slots.contains(&ABSENT) {
                    self.admit(ids, slots)?;
                }
                self.rows.touch(slots);
            }
            let slab = (&mut *self.rows.slab, stride);
            self.executor.by_target((gradients, width), &slots, slab, |gradients, slots, slab| {
                update_rows(rule, slab, stride, width, slots, gradients)
            });
        }
        self.steps += 1;
        self.rows.end_step();
        self.counts.end_step();
        Ok(())
    }

    /// Gives the distinct `ids` these weights and fresh optimizer state, whatever their counts.
    pub(crate) fn set(&mut self, ids: &[u64], weights: &[f32]) -> io::Result<()> {
        let (width, rows) = (self.spec.width, self.block_rows());
        for (ids, weights) in ids.chunks(rows).zip(weights.chunks(rows * width)) {
            // Deleting first frees the slots that the same ids then take again.
            self.delete(ids);
            let slots = self.create_rows(ids, weights)?;
            self.rows.touch(&slots);
            if slots.len() < ids.len() {
                return Err(io::Error::other("its memory cap leaves no room, even after evicting"));
            }
        }
        Ok(())
    }

    /// Gives the distinct `ids` this optimizer state. Their weights stay as they read now.
    pub(crate) fn set_state(&mut self, ids: &[u64], state: &[f32]) -> io::Result<()> {
        let Spec { width, stride, .. } = self.spec;
        let rows = self.block_rows();
        for (ids, state) in ids.chunks(rows).zip(state.chunks(rows * (stride - width))) {
            self.set(ids, &self.read(ids))?;
            for (slot, state) in self.rows.find(ids).into_iter().zip(state.chunks(stride - width)) {
                self.rows.slab[slot as usize * stride..][width..stride].copy_from_slice(state);
            }
        }
        Ok(())
    }

    /// Sets the step count that the optimizer's rule sees. Ages keep their own count, which a
    /// checkpoint does not store apart, so the two may differ only where ages do not matter.
    pub(crate) fn set_steps(&mut self, steps: u64) -> Result<(), String> {
        if self.rows.minds_age() && steps != self.steps {
            let name = self.spec.name();
            return Err(format!(
                "table {name:?} expires or evicts rows by its step count, so only a checkpoint can set that"
            ));
        }
        (self.steps, self.copies) = (steps, Copies::default());
        Ok(())
    }

    /// Forgets the rows and counts of the distinct `ids`.
    pub(crate) fn delete(&mut self, ids: &[u64]) {
        self.copies = Copies::default();
        self.rows.forget(ids, &self.executor);
        self.counts.forget(ids, &self.executor);
    }

    /// One page of ids and weights, and the cursor of the next, which is 0 after the last.
    pub(crate) fn scan(&self, cursor: u64) -> (Vec<u64>, Vec<f32>, u64) {
        let Spec { width, stride, .. } = self.spec;
        let records = PAGE_VALUES / (width + 2);
        let mut span = self.rows.span(cursor.min(HASHES - 1), records);
        let (mut ids, mut slots) = self.rows.entries_in(span.clone());
        // A direct index is walked in the order of the ids, which may all lie close together.
        while ids.len() > 4 * records && span.end - span.start > 1 {
            span.end = span.start + ((span.end - span.start) / (ids.len() / records) as u64).max(1);
            (ids, slots) = self.rows.entries_in(span.clone());
        }
        let mut weights = vec![0.0; ids.len() * width];
        gather(&self.rows.slab, stride, width, &slots, &mut weights);
        (ids, weights, span.end % HASHES)
    }
}
