//! Fixed-size records by id, which can grow old. A table keeps its rows in one, and its counts of
//! ids that have no row yet in another.

mod changes;
mod saving;

use std::io;
use std::ops::Range;

use changes::Changes;
use rowferry_kernels::{ABSENT, Executor};

use super::index::{HASHES, Index};
use super::pages::Pages;

/// The records whose ages stand for all, when the oldest must go.
const AGE_SAMPLES: usize = 512;
/// A sweep looks at about this many records at a time.
const SWEEP_RECORDS: usize = 2048;

/// The ids that are looked up at a time.
const FIND_IDS: usize = 1024;
/// Finding an id reads a cache line, and so costs as much as going through this many values.
const LINE_VALUES: usize = 16;

/// How a store minds the ages of its records.
#[derive(Clone, Copy)]
pub(super) struct Ageing {
    /// A record is gone at this age, whether or not its memory has been reclaimed yet.
    pub max_age: Option<u32>,
    /// Ages are needed to choose which records to evict.
    pub evicts: bool,
}

pub(super) struct Store {
    index: Index,
    pub slab: Pages<f32>,
    stride: usize,
    ageing: Ageing,
    /// For each slot, the step that last touched it, wrapping. Empty if ages do not matter.
    touched: Pages<u32>,
    /// The steps that have ended, wrapping.
    now: u32,
    /// The slots ever used. They stay allocated.
    slots: usize,
    len: usize,
    /// The first free slot. Each holds the number of the next in its first value.
    free: u32,
    /// The records ever removed. While it stays, so does every record's slot.
    pub removals: u64,
    /// Absent before the first checkpoint, and once listing them would cost more than it saves.
    changes: Option<Changes>,
    /// Where the next sweep starts.
    hand: u64,
    /// The slots that the running step has touched.
    touches: usize,
    /// Set once only records of the running step are left, so that evicting is in vain.
    is_exhausted: bool,
}

impl Store {
    pub(super) fn new(stride: usize, index: Index, ageing: Ageing) -> Self {
        let (slab, touched) = (Pages::empty(), Pages::empty());
        Self {
            index,
            slab,
            stride,
            ageing,
            touched,
            now: 0,
            slots: 0,
            len: 0,
            free: ABSENT,
            removals: 0,
            changes: None,
            hand: 0,
            touches: 0,
            is_exhausted: false,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// What one more slot takes.
    pub(super) fn slot_bytes(&self) -> u64 {
        ((self.stride + usize::from(self.minds_age())) * size_of::<f32>()
            + self.index.entry_bytes()) as u64
    }

    pub(super) fn bytes(&self) -> u64 {
        self.slots as u64 * self.slot_bytes()
    }

    /// How many records can be added in slots that exist already.
    pub(super) fn spare(&self) -> usize {
        self.slots - self.len
    }

    pub(super) fn minds_age(&self) -> bool {
        self.ageing.max_age.is_some() || self.ageing.evicts
    }

    /// The steps that have ended since the slot was touched: -1 if the running one touched it.
    fn age(&self, slot: u32) -> i32 {
        self.now.wrapping_sub(self.touched[slot as usize]) as i32
    }

    fn has_expired(&self, slot: u32) -> bool {
        slot != ABSENT && self.ageing.max_age.is_some_and(|most| self.age(slot) >= most as i32)
    }

    /// The slot of each id, or `ABSENT`.
    pub(super) fn find(&self, ids: &[u64]) -> Vec<u32> {
        let mut slots = self.locate(ids, &Executor::serial());
        if self.ageing.max_age.is_some() {
            slots
                .iter_mut()
                .filter(|slot| self.has_expired(**slot))
                .for_each(|slot| *slot = ABSENT);
        }
        slots
    }

    /// Like `find` for distinct ids, after which the absent ones can be created.
    pub(super) fn find_to_change(&mut self, ids: &[u64], executor: &Executor) -> Vec<u32> {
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
    fn locate(&self, ids: &[u64], executor: &Executor) -> Vec<u32> {
        let mut slots = vec![0; ids.len()];
        let blocks = ids.chunks(FIND_IDS).zip(slots.chunks_mut(FIND_IDS));
        executor
            .for_each(ids.len() * LINE_VALUES, blocks, |(ids, slots)| self.index.find(ids, slots));
        slots
    }

    /// Marks slots as changed, and as touched by the running step or, between steps, by the next.
    pub(super) fn touch(&mut self, slots: &[u32]) {
        self.changes.iter_mut().for_each(|changes| changes.mark(slots, self.slots));
        if self.minds_age() {
            self.touches += slots.len();
            let (touched, step) = (&mut *self.touched, self.now.wrapping_add(1));
            slots
                .iter()
                .filter(|&&slot| slot != ABSENT)
                .for_each(|&slot| touched[slot as usize] = step);
        }
    }

    /// Gives each of the distinct, absent `ids` a slot, which the caller must fill and touch.
    pub(super) fn create(&mut self, ids: &[u64]) -> io::Result<Vec<u32>> {
        let needed = self.slots.max(self.len + ids.len());
        self.grow_to(needed)?;
        self.index.reserve(ids)?;
        let mut slots = Vec::with_capacity(ids.len());
        while self.free != ABSENT && slots.len() < ids.len() {
            slots.push(self.free);
            self.free = self.slab[self.free as usize * self.stride].to_bits();
        }
        slots.extend(self.slots as u32..needed as u32);
        self.index.insert(ids, &slots);
        (self.slots, self.len) = (needed, self.len + ids.len());
        Ok(slots)
    }

    fn grow_to(&mut self, slots: usize) -> io::Result<()> {
        if slots >= ABSENT as usize {
            return Err(io::Error::other("a shard holds at most 2³² - 2 rows of one table"));
        }
        self.slab.grow_to(slots * self.stride)?;
        self.touched.grow_to(if self.minds_age() { slots } else { 0 })
    }

    pub(super) fn remove(&mut self, id: u64, slot: u32) {
        self.index.remove(id);
        self.release(slot);
        (self.len, self.removals) = (self.len - 1, self.removals + 1);
        self.changes.take_if(|changes| changes.removed.len() > self.slots / 2 + SWEEP_RECORDS);
        self.changes.iter_mut().for_each(|changes| changes.removed.push(id));
    }

    fn release(&mut self, slot: u32) {
        self.slab[slot as usize * self.stride] = f32::from_bits(self.free);
        self.free = slot;
    }

    /// The part of the walk from `start` that holds about `records` when no slot is free.
    pub(super) fn span(&self, start: u64, records: usize) -> Range<u64> {
        start..HASHES.min(start + (HASHES * records as u64).div_ceil(self.slots.max(1) as u64))
    }

    /// The ids and slots in a part of the walk over all records.
    pub(super) fn entries_in(&self, span: Range<u64>) -> (Vec<u64>, Vec<u32>) {
        self.index.entries_in(span).into_iter().filter(|&(_, slot)| !self.has_expired(slot)).unzip()
    }

    /// Looks at about `records` more records, and removes those of at least this age.
    fn sweep(&mut self, records: usize, age: i32) -> u64 {
        let span = self.span(self.hand, records);
        self.hand = span.end % HASHES;
        let entries = self.index.entries_in(span.clone()).into_iter();
        let old: Vec<_> = entries.filter(|&(_, slot)| self.age(slot) >= age).collect();
        old.into_iter().for_each(|(id, slot)| self.remove(id, slot));
        span.end - span.start
    }

    /// Ends a step. It reclaims some expired records: enough to pass over all of them four times
    /// in `max_age` steps, but never much more work than the step itself was.
    pub(super) fn end_step(&mut self) {
        self.now = self.now.wrapping_add(1);
        if let Some(max_age) = self.ageing.max_age.filter(|_| self.len > 0) {
            let due = (4 * self.slots).div_ceil(max_age as usize).min(self.slots);
            self.sweep(due.min(8 * self.touches + SWEEP_RECORDS), max_age as i32);
        }
        (self.touches, self.is_exhausted) = (0, false);
        self.index.end_step();
    }

    /// Removes old records until `spare` reaches `wanted`, or only those of the running step are left.
    pub(super) fn evict(&mut self, wanted: usize) {
        if self.spare() >= wanted || self.len == 0 || self.is_exhausted {
            return;
        }
        // The sample goes by ids and not by slots, so that it is the same after a checkpoint's load.
        let (mut ages, mut walked) = (Vec::new(), 0);
        while ages.len() < AGE_SAMPLES && walked < HASHES {
            let span = self.span((self.hand + walked) % HASHES, AGE_SAMPLES);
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
