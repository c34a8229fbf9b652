//! Finding, creating and evicting records.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use rowferry_kernels::{ABSENT, Executor, gather};

use super::marks::Marks;
use crate::index::{HASHES, Index};
use crate::pages::Pages;
use crate::spill::SpillStore;
use crate::store::RowStore;

/// The records whose ages stand for all, when the oldest must go.
const AGE_SAMPLES: usize = 512;
/// A sweep looks at about this many records at a time.
const SWEEP_RECORDS: usize = 2048;

/// With more removals to pass on, a copy begins again.
const MOST_UNSENT_REMOVALS: usize = 1 << 19;

/// The ids that are looked up at a time.
const FIND_IDS: usize = 1024;
/// Finding an id reads a cache line, and so costs as much as going through this many values.
const LINE_VALUES: usize = 16;

/// What the ages of records are needed for.
#[derive(Clone, Copy)]
pub(crate) struct Ageing {
    /// A record is gone at this age, whether or not its memory has been reclaimed yet.
    pub max_age: Option<u32>,
    /// Ages are needed to choose which records to evict.
    pub evicts: bool,
}

/// The slots that were written since the last checkpoint, or that a replica has as they are. Either
/// way, with the ids that were removed since.
#[derive(Default)]
pub(super) struct Changes {
    pub marks: Marks,
    pub removed: Vec<u64>,
}

pub(crate) struct Records {
    pub index: Index,
    pub store: Box<dyn RowStore>,
    /// The store, if it spills.
    pub spill: Option<Arc<SpillStore>>,
    pub stride: usize,
    pub(super) ageing: Ageing,
    /// For each slot, the step that last touched it, wrapping. Empty if ages do not matter.
    pub touched: Pages<u32>,
    /// The steps that have ended, wrapping.
    pub now: u32,
    /// The slots ever used. They stay allocated.
    pub(super) slots: usize,
    /// The slots that hold no record. The last is taken first.
    pub(super) free: Vec<u32>,
    /// The records ever removed. While it stays, so does every record's slot.
    pub removals: u64,
    /// Absent before the first checkpoint, and once listing them would cost more than it saves.
    pub(super) changes: Option<Changes>,
    /// Present while the records are being copied to a replica.
    pub(super) sent: Option<Changes>,
    /// Where the next sweep starts.
    pub(super) sweep_cursor: u64,
    /// The slots that the running step has touched.
    pub(super) touches: usize,
    /// Set once only records of the running step are left, so that evicting is in vain.
    is_exhausted: bool,
}

impl Records {
    pub(crate) fn new(
        store: Box<dyn RowStore>,
        stride: usize,
        index: Index,
        ageing: Ageing,
    ) -> Self {
        Self {
            index,
            store,
            spill: None,
            stride,
            ageing,
            touched: Pages::empty(),
            now: 0,
            slots: 0,
            free: Vec::new(),
            removals: 0,
            changes: None,
            sent: None,
            sweep_cursor: 0,
            touches: 0,
            is_exhausted: false,
        }
    }

    pub(crate) fn spilling(
        store: Arc<SpillStore>,
        stride: usize,
        index: Index,
        ageing: Ageing,
    ) -> Self {
        Self { spill: Some(store.clone()), ..Self::new(Box::new(store), stride, index, ageing) }
    }

    pub(crate) fn len(&self) -> usize {
        self.slots - self.free.len()
    }

    /// What one more slot takes.
    pub(crate) fn slot_bytes(&self) -> u64 {
        ((self.stride + usize::from(self.tracks_age())) * size_of::<f32>()
            + self.index.entry_bytes()) as u64
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.slots as u64 * self.slot_bytes()
    }

    /// How many records can be added in slots that exist already.
    pub(crate) fn spare(&self) -> usize {
        self.free.len()
    }

    pub(crate) fn tracks_age(&self) -> bool {
        self.ageing.max_age.is_some() || self.ageing.evicts
    }

    /// The steps that have ended since the slot was touched: -1 if the running one touched it.
    fn age(&self, slot: u32) -> i32 {
        self.now.wrapping_sub(self.touched[slot as usize]) as i32
    }

    pub(crate) fn has_expired(&self, slot: u32) -> bool {
        slot != ABSENT && self.ageing.max_age.is_some_and(|most| self.age(slot) >= most as i32)
    }

    /// The slot of each id, or `ABSENT`.
    pub(crate) fn find(&self, ids: &[u64]) -> Vec<u32> {
        let mut slots = self.locate(ids, &Executor::serial());
        if self.ageing.max_age.is_some() {
            for slot in &mut slots {
                if self.has_expired(*slot) {
                    *slot = ABSENT;
                }
            }
        }
        slots
    }

    /// Like `find` for distinct ids, after which the absent ones can be created.
    pub(crate) fn find_to_change(&mut self, ids: &[u64], executor: &Executor) -> Vec<u32> {
        let mut slots = self.locate(ids, executor);
        if self.ageing.max_age.is_some() {
            for (&id, slot) in ids.iter().zip(&mut slots) {
                if self.has_expired(*slot) {
                    self.remove(id, std::mem::replace(slot, ABSENT));
                }
            }
        }
        slots
    }

    /// Finds expired records too.
    pub(super) fn locate(&self, ids: &[u64], executor: &Executor) -> Vec<u32> {
        let mut slots = vec![0; ids.len()];
        let blocks = ids.chunks(FIND_IDS).zip(slots.chunks_mut(FIND_IDS));
        executor
            .for_each(ids.len() * LINE_VALUES, blocks, |(ids, slots)| self.index.find(ids, slots));
        slots
    }

    /// Copies the first `width` values of each record to `out`, and skips `ABSENT`.
    pub(crate) fn gather(&self, slots: &[u32], width: usize, out: &mut [f32]) -> io::Result<()> {
        let stride = self.stride;
        self.store.read(slots, &mut |values, places| gather(values, stride, width, places, out))
    }

    /// Marks slots as changed, and as touched by the running step or, between steps, by the next.
    pub(crate) fn touch(&mut self, slots: &[u32]) {
        if let Some(changes) = &mut self.changes {
            changes.marks.set(slots, self.slots);
        }
        if let Some(sent) = &mut self.sent {
            sent.marks.clear(slots);
        }
        if self.tracks_age() {
            self.touches += slots.len();
            let touched = &mut *self.touched;
            for &slot in slots.iter().filter(|&&slot| slot != ABSENT) {
                touched[slot as usize] = self.now.wrapping_add(1);
            }
        }
    }

    /// Gives each of the distinct, absent `ids` a record that `fill` writes. The caller must touch them.
    pub(crate) fn create(
        &mut self,
        ids: &[u64],
        mut fill: impl FnMut(&mut [f32], &[u32]),
    ) -> io::Result<Vec<u32>> {
        let needed = self.slots.max(self.len() + ids.len());
        self.grow_to(needed)?;
        self.index.reserve(ids)?;
        let still_free = self.free.len().saturating_sub(ids.len());
        let reused = self.free[still_free..].iter().rev().copied();
        let slots: Vec<u32> = reused.chain(self.slots as u32..needed as u32).collect();
        self.store.write(&slots, &mut fill)?;
        self.index.insert(ids, &slots);
        self.free.truncate(still_free);
        self.slots = needed;
        Ok(slots)
    }

    pub(super) fn grow_to(&mut self, slots: usize) -> io::Result<()> {
        if slots >= ABSENT as usize {
            let why = "a shard holds at most 2³² - 2 rows of one table";
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, why));
        }
        self.store.grow_to(slots)?;
        let ages = if self.tracks_age() { slots } else { 0 };
        if let Some(spill) = &self.spill {
            let words = ages + self.free.len();
            spill.note_index_bytes(false, (self.index.bytes() + words * size_of::<u32>()) as u64);
        }
        self.touched.grow_to(ages)
    }

    pub(crate) fn remove(&mut self, id: u64, slot: u32) {
        self.index.remove(id);
        if let Some(spill) = &self.spill {
            spill.discard(slot);
        }
        self.free.push(slot);
        self.removals += 1;
        self.changes.take_if(|changes| changes.removed.len() > self.slots / 2 + SWEEP_RECORDS);
        self.sent.take_if(|sent| sent.removed.len() > MOST_UNSENT_REMOVALS);
        for changes in [&mut self.changes, &mut self.sent].into_iter().flatten() {
            changes.removed.push(id);
        }
    }

    /// The part of the walk from `start` that holds about `records` when no slot is free.
    pub(crate) fn span(&self, start: u64, records: usize) -> Range<u64> {
        start..HASHES.min(start + (HASHES * records as u64).div_ceil(self.slots.max(1) as u64))
    }

    /// About so many `records` of the walk over all, expired or not, and the next page's cursor. That
    /// is 0 after the last.
    pub(crate) fn page(&self, cursor: u64, records: usize) -> (Vec<(u64, u32)>, u64) {
        let mut span = self.span(cursor.min(HASHES - 1), records);
        let mut entries = self.index.entries_in(span.clone());
        // A direct index is walked in the order of the ids, which may all lie close together.
        while entries.len() > 4 * records && span.end - span.start > 1 {
            let length = (span.end - span.start) / (entries.len() / records) as u64;
            span.end = span.start + length.max(1);
            entries = self.index.entries_in(span.clone());
        }
        (entries, span.end % HASHES)
    }

    /// The ids of all records that have not expired, in no order.
    pub(crate) fn ids(&self) -> Vec<u64> {
        let mut ids = Vec::with_capacity(self.len());
        for run in self.index.runs() {
            self.index.visit(run, |id, slot| {
                if !self.has_expired(slot) {
                    ids.push(id);
                }
            });
        }
        ids
    }

    /// For each slot, whether it holds a record and is none of `others`.
    pub(crate) fn used_slots_but(&self, others: &[u32]) -> Vec<bool> {
        let mut is_used = vec![true; self.slots];
        for &slot in self.free.iter().chain(others) {
            is_used[slot as usize] = false;
        }
        is_used
    }

    /// Looks at about `records` more records, and removes those of at least this age.
    fn sweep(&mut self, records: usize, age: i32) -> u64 {
        let span = self.span(self.sweep_cursor, records);
        self.sweep_cursor = span.end % HASHES;
        for (id, slot) in self.index.entries_in(span.clone()) {
            if self.age(slot) >= age {
                self.remove(id, slot);
            }
        }
        span.end - span.start
    }

    /// Ends a step. It reclaims some expired records: enough to pass over all of them four times
    /// in `max_age` steps, but never much more work than the step itself was.
    pub(crate) fn end_step(&mut self) {
        self.now = self.now.wrapping_add(1);
        if let Some(max_age) = self.ageing.max_age.filter(|_| self.len() > 0) {
            let due = (4 * self.slots).div_ceil(max_age as usize).min(self.slots);
            self.sweep(due.min(8 * self.touches + SWEEP_RECORDS), max_age as i32);
        }
        self.touches = 0;
        self.is_exhausted = false;
        self.index.end_step();
    }

    /// How many of `wanted` new records fit in `room` more bytes, after evicting if that is allowed.
    pub(crate) fn make_room(&mut self, wanted: usize, room: u64) -> usize {
        if !self.ageing.evicts {
            return wanted;
        }
        let new_slots = (room / self.slot_bytes()).min(wanted as u64) as usize;
        self.evict(wanted - new_slots);
        wanted.min(new_slots + self.spare())
    }

    /// Removes old records until `spare` reaches `wanted`, or only those of the running step are left.
    fn evict(&mut self, wanted: usize) {
        if self.spare() >= wanted || self.len() == 0 || self.is_exhausted {
            return;
        }
        // The sample goes by ids and not by slots, so that it is the same after a checkpoint's load.
        let mut ages = Vec::new();
        let mut walked = 0;
        while ages.len() < AGE_SAMPLES && walked < HASHES {
            let span = self.span((self.sweep_cursor + walked) % HASHES, AGE_SAMPLES);
            walked += span.end - span.start;
            ages.extend(self.index.entries_in(span).into_iter().map(|(_, slot)| self.age(slot)));
        }
        ages.sort_unstable();
        // First the oldest eighth, then ever younger ones.
        let ages = [8, 4, 2].map(|share| ages[ages.len() - 1 - ages.len() / share].max(0));
        for age in ages.into_iter().chain([0]) {
            let mut swept = 0;
            while swept < HASHES && self.spare() < wanted {
                swept += self.sweep(SWEEP_RECORDS.min(8 * (wanted - self.spare())), age);
            }
        }
        self.is_exhausted = self.spare() < wanted;
    }
}

/// The positions that have no slot, and the ids there.
pub(crate) fn absent_ids(ids: &[u64], slots: &[u32]) -> (Vec<u32>, Vec<u64>) {
    // Writing every position and keeping some spares a branch that cannot be predicted.
    let mut positions = vec![0; ids.len()];
    let mut count = 0;
    for (position, &slot) in slots.iter().enumerate() {
        positions[count] = position as u32;
        count += usize::from(slot == ABSENT);
    }
    positions.truncate(count);
    let absent = positions.iter().map(|&position| ids[position as usize]).collect();
    (positions, absent)
}
