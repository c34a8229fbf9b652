//! Listing records for a file, and taking them back.

use std::io;
use std::ops::Range;

use rowferry_kernels::{ABSENT, Executor};

use super::map::{Changes, Records, absent_ids};
use super::marks::Marks;
use crate::index::HASHES;
use crate::placement::{PARTITIONS, partition_of};

impl Records {
    /// Starts to note changes afresh.
    pub(crate) fn forget_changes(&mut self) {
        self.changes = Some(Changes::default());
    }

    /// The next checkpoint will be a full one.
    pub(crate) fn note_all_changed(&mut self) {
        self.changes = None;
        if let Some(sent) = &mut self.sent {
            sent.marks = Marks::default();
        }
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

    /// Runs of partitions that can each be listed quickly, and together are `within`.
    pub(crate) fn runs(&self, within: &Range<usize>) -> Vec<Range<usize>> {
        let cut = |run: Range<usize>| run.start.max(within.start)..run.end.min(within.end);
        self.index.runs().into_iter().map(cut).filter(|run| !run.is_empty()).collect()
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
            if changes.is_none_or(|changes| changes.marks.has(slot)) {
                each(id, slot);
            }
        });
    }

    pub(crate) fn unexpired(&self, within: &Range<usize>) -> u64 {
        let runs = self.runs(within);
        if self.ageing.max_age.is_none() && runs == self.index.runs() {
            return self.len() as u64;
        }
        let mut count = 0;
        for run in runs {
            self.index.visit(run, |_, slot| count += u64::from(!self.has_expired(slot)));
        }
        count
    }

    /// All that decides what a cap evicts next, besides the records and their ages.
    pub(crate) fn eviction_state(&self) -> [u64; 3] {
        [self.slots as u64, self.sweep_cursor, self.touches as u64]
    }

    /// Gives an empty index room for this many records in each partition.
    pub(crate) fn prepare_for(&mut self, records: &[usize; PARTITIONS]) -> io::Result<()> {
        self.index.prepare(records)?;
        // A cap that is too small for them all then says so at once.
        if self.spill.is_some() { self.grow_to(records.iter().sum()) } else { Ok(()) }
    }

    /// Writes the records of the distinct `ids`. With no `touched`, they count as new.
    pub(crate) fn restore(
        &mut self,
        ids: &[u64],
        values: &[f32],
        touched: &[u32],
    ) -> io::Result<()> {
        self.spill.iter().try_for_each(|spill| spill.pool.check_room())?;
        let mut slots = self.locate(ids, &Executor::serial());
        let (positions, absent) = absent_ids(ids, &slots);
        for (position, slot) in positions.into_iter().zip(self.create(&absent, |_, _| {})?) {
            slots[position as usize] = slot;
        }
        self.index.end_step();
        let stride = self.stride;
        self.store.write(&slots, &mut |stored, places| {
            for (&place, record) in places.iter().zip(values.chunks(stride)) {
                stored[place as usize * stride..][..stride].copy_from_slice(record);
            }
        })?;
        if self.tracks_age() {
            for (at, &slot) in slots.iter().enumerate() {
                self.touched[slot as usize] = touched.get(at).copied().unwrap_or(self.now);
            }
        }
        Ok(())
    }

    /// Removes whichever of the distinct `ids` have records, expired or not.
    pub(crate) fn forget(&mut self, ids: &[u64], executor: &Executor) {
        for (&id, slot) in ids.iter().zip(self.locate(ids, executor)) {
            if slot != ABSENT {
                self.remove(id, slot);
            }
        }
    }

    /// Takes over the state of the table that saved just these records, if that state matters.
    pub(crate) fn restore_eviction(&mut self, state: [u64; 3]) -> io::Result<()> {
        let [slots, sweep_cursor, touches] = state;
        if !self.ageing.evicts {
            return Ok(());
        }
        self.sweep_cursor = sweep_cursor % HASHES;
        self.touches = touches as u32 as usize;
        let slots = self.slots.max(slots.try_into().unwrap_or(usize::MAX));
        self.grow_to(slots)?;
        self.free.extend(self.slots as u32..slots as u32);
        self.slots = slots;
        Ok(())
    }
}
