//! One shard of one table.

mod admission;
mod buckets;
mod budget;
mod index;
mod pages;
mod spec;
mod store;

use std::io;
use std::ops::Range;

use admission::absent_ids;
pub use budget::MemoryCap;
pub(crate) use budget::{Budget, Pool};
use index::HASHES;
use rowferry_kernels::{ABSENT, gather, initial_rows, scatter, update_rows};
pub(crate) use spec::Spec;
use store::{Ageing, Store};

use crate::proto::{Optimizer, WhenFull};
use crate::rule;

/// Rows are handled about this many values at a time, so that each pass over a block finds in the
/// cache what the pass before it touched.
const BLOCK_VALUES: usize = 1 << 14;
/// About the values on one page of a scan.
const PAGE_VALUES: usize = 1 << 18;

pub(crate) struct Table {
    spec: Spec,
    /// Each row's weights, then its optimizer state.
    rows: Store,
    /// How often each id that has no row yet was seen.
    counts: Store,
    budget: Budget,
    /// The updates so far, also those that touched no row of this shard.
    steps: u64,
}

impl Table {
    pub(crate) fn new(spec: Spec, partitions: Range<usize>, budget: Budget) -> Self {
        let ageing = Ageing { max_age: spec.declared.max_age, evicts: budget.has(WhenFull::Evict) };
        let rows = Store::new(spec.stride, partitions.clone(), ageing);
        Self { spec, rows, counts: Store::new(1, partitions, ageing), budget, steps: 0 }
    }

    pub(crate) fn steps(&self) -> u64 {
        self.steps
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
        BLOCK_VALUES.div_ceil(self.spec.width)
    }

    /// The weights of `ids`, in their order. An absent id reads as its initial value.
    pub(crate) fn read(&self, ids: &[u64]) -> Vec<f32> {
        let Spec { width, stride, .. } = self.spec;
        let mut values = Vec::with_capacity(ids.len() * width);
        for ids in ids.chunks(self.block_rows()) {
            let slots = self.rows.find(ids);
            let start = values.len();
            values.resize(start + ids.len() * width, 0.0);
            let block = &mut values[start..];
            gather(&self.rows.slab, stride, width, &slots, block);
            let (positions, absent) = absent_ids(ids, &slots);
            scatter(&self.initial_weights(&absent), width, &positions, width, block);
        }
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
        let (width, stride, rows) = (self.spec.width, self.spec.stride, self.block_rows());
        if self.budget.has(WhenFull::Evict) {
            // Otherwise an early block could evict a row that a later one updates.
            for ids in pieces.clone().flat_map(|(ids, _)| ids.chunks(rows)) {
                self.rows.touch(&self.rows.find(ids));
            }
        }
        for (ids, gradients) in
            pieces.flat_map(|(ids, values)| ids.chunks(rows).zip(values.chunks(rows * width)))
        {
            let mut slots = self.rows.find_to_change(ids);
            let (positions, absent) = absent_ids(ids, &slots);
            let verdicts =
                positions.into_iter().zip(absent.iter().copied()).zip(self.sight(&absent)?);
            let admitted =
                verdicts.filter_map(|(newcomer, is_admitted)| is_admitted.then_some(newcomer));
            let (positions, admitted): (Vec<u32>, Vec<u64>) = admitted.unzip();
            for (position, slot) in positions.into_iter().zip(self.create_rows(&admitted)?) {
                slots[position as usize] = slot;
            }
            self.rows.touch(&slots);
            update_rows(rule, &mut self.rows.slab, stride, width, &slots, gradients);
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
            let slots = self.create_rows(ids)?;
            self.rows.touch(&slots);
            self.reset(&slots, &weights[..slots.len() * width]);
            if slots.len() < ids.len() {
                return Err(io::Error::other("its memory cap leaves no room, even after evicting"));
            }
        }
        Ok(())
    }

    /// Forgets the rows and counts of the distinct `ids`.
    pub(crate) fn delete(&mut self, ids: &[u64]) {
        for store in [&mut self.rows, &mut self.counts] {
            let found =
                ids.iter().zip(store.find_to_change(ids)).filter(|(_, slot)| *slot != ABSENT);
            found.for_each(|(&id, slot)| store.remove(id, slot));
        }
    }

    /// One page of ids and weights, and the cursor of the next, which is 0 after the last.
    pub(crate) fn scan(&self, cursor: u64) -> (Vec<u64>, Vec<f32>, u64) {
        let Spec { width, stride, .. } = self.spec;
        let span = self.rows.span(cursor.min(HASHES - 1), PAGE_VALUES / (width + 2));
        let (ids, slots) = self.rows.entries_in(span.clone());
        let mut weights = vec![0.0; ids.len() * width];
        gather(&self.rows.slab, stride, width, &slots, &mut weights);
        (ids, weights, span.end % HASHES)
    }
}
