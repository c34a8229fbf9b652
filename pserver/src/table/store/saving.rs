//! A store's side of checkpoints: listing its records, and taking them back.

use std::io;
use std::ops::Range;

use rowferry_kernels::{ABSENT, Executor};

use super::Store;
use super::changes::Changes;
use crate::placement::{PARTITIONS, partition_of};
use crate::table::admission::absent_ids;
use crate::table::index::HASHES;

impl Store {
    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    /// Starts to note changes afresh.
    pub(crate) fn forget_changes(&mut self) {
        self.changes = Some(Changes::default());
    }

    pub(crate) fn knows_changes(&self) -> bool {
        self.changes.is_some()
    }

    /// The ids that were removed since `forget_changes`, by partition and then by id.
    pub(crate) fn removed_ids(&self) -> Vec<u64> {
        let mut ids = self.changes.as_ref().map_or(Vec::new(), |changes| changes.removed.clone());
        ids.sort_unstable_by_key(|&id| (partition_of(id), id));
        ids.dedup();
        ids
    }

    /// Runs of partitions that can each be listed quickly.
    pub(crate) fn runs(&self) -> Vec<Range<usize>> {
        self.index.runs()
    }

    /// Visits the id and slot of each record in one of the runs, expired or not.
    pub(crate) fn visit(
        &self,
        run: Range<usize>,
        only_changed: bool,
        mut each: impl FnMut(u64, u32),
    ) {
        let changes = self.changes.as_ref().filter(|_| only_changed);
        self.index.visit(run, |id, slot| {
            if changes.is_none_or(|changes| changes.has(slot)) {
                each(id, slot);
            }
        });
    }

    pub(crate) fn unexpired(&self) -> u64 {
        let mut count = self.len as u64;
        for run in self.runs().into_iter().filter(|_| self.ageing.max_age.is_some()) {
            self.index.visit(run, |_, slot| count -= u64::from(self.has_expired(slot)));
        }
        count
    }

    pub(crate) fn touched_at(&self, slot: u32) -> u32 {
        self.touched[slot as usize]
    }

    /// All that decides what a cap evicts next, besides the records and their ages.
    pub(crate) fn eviction_state(&self) -> [u64; 3] {
        [self.slots as u64, self.hand, self.touches as u64]
    }

    /// Readies an empty store for this many records in each partition, after `steps` steps.
    pub(crate) fn prepare(&mut self, records: &[usize; PARTITIONS], steps: u64) -> io::Result<()> {
        self.now = steps as u32;
        self.index.prepare(records)
    }

    /// Writes the records of the distinct `ids`, cut to this store's length. With no `touched`, they count as new.
    pub(crate) fn restore(
        &mut self,
        ids: &[u64],
        values: &[f32],
        touched: &[u32],
    ) -> io::Result<()> {
        let mut slots = self.locate(ids, &Executor::serial());
        let (positions, absent) = absent_ids(ids, &slots);
        for (position, slot) in positions.into_iter().zip(self.create(&absent)?) {
            slots[position as usize] = slot;
        }
        self.index.end_step();
        for (&slot, record) in slots.iter().zip(values.chunks(values.len() / ids.len().max(1))) {
            self.slab[slot as usize * self.stride..][..self.stride]
                .copy_from_slice(&record[..self.stride]);
        }
        if self.minds_age() {
            for (at, &slot) in slots.iter().enumerate() {
                self.touched[slot as usize] = touched.get(at).copied().unwrap_or(self.now);
            }
        }
        Ok(())
    }

    /// Removes whichever of the distinct `ids` have records, expired or not.
    pub(crate) fn forget(&mut self, ids: &[u64], executor: &Executor) {
        let found = ids.iter().zip(self.locate(ids, executor)).filter(|(_, slot)| *slot != ABSENT);
        found.for_each(|(&id, slot)| self.remove(id, slot));
    }

    /// Takes over the state of the store that saved just these records, if that state matters.
    pub(crate) fn restore_eviction(&mut self, [slots, hand, touches]: [u64; 3]) -> io::Result<()> {
        if !self.ageing.evicts {
            return Ok(());
        }
        (self.hand, self.touches) = (hand % HASHES, touches as u32 as usize);
        let slots = self.slots.max(slots.try_into().unwrap_or(usize::MAX));
        self.grow_to(slots)?;
        (self.slots..slots).for_each(|slot| self.release(slot as u32));
        self.slots = slots;
        Ok(())
    }
}
