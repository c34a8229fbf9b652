//! Which absent ids get a row: those seen often enough, as far as memory allows.

use std::io;

use rowferry_kernels::{ABSENT, scatter};

use super::Table;
use super::store::Store;
use crate::proto::WhenFull;

/// The positions that have no slot, and the ids there.
pub(super) fn absent_ids(ids: &[u64], slots: &[u32]) -> (Vec<u32>, Vec<u64>) {
    // Writing every position and keeping some spares a branch that cannot be predicted.
    let (mut positions, mut count) = (vec![0; ids.len()], 0);
    for (position, &slot) in slots.iter().enumerate() {
        positions[count] = position as u32;
        count += usize::from(slot == ABSENT);
    }
    positions.truncate(count);
    let absent = positions.iter().map(|&position| ids[position as usize]).collect();
    (positions, absent)
}

/// Creates as many of `ids`, from the first, as fit in `room` bytes and in what can be evicted.
fn create_within(store: &mut Store, ids: &[u64], room: u64, evicts: bool) -> io::Result<Vec<u32>> {
    if !evicts {
        return store.create(ids);
    }
    let new_slots = (room / store.slot_bytes()).min(ids.len() as u64) as usize;
    store.evict(ids.len() - new_slots);
    store.create(&ids[..ids.len().min(new_slots + store.spare())])
}

impl Table {
    fn min_count(&self) -> f32 {
        self.spec.declared.min_count.max(1) as f32
    }

    fn sightings(&self, count_slot: u32) -> f32 {
        if count_slot == ABSENT { 0.0 } else { self.counts.slab[count_slot as usize] }
    }

    /// The bytes that the table would grow by to give the distinct `ids` their rows or, if
    /// `is_sighting`, their counts.
    pub(crate) fn growth<'a>(
        &self,
        ids: impl Iterator<Item = &'a [u64]>,
        is_sighting: bool,
    ) -> u64 {
        let (mut rows, mut counts) = (0, 0usize);
        for ids in ids.flat_map(|ids| ids.chunks(self.block_rows())) {
            let (_, absent) = absent_ids(ids, &self.rows.find(ids));
            for slot in self.counts.find(&absent) {
                let is_admitted = !is_sighting || self.sightings(slot) + 1.0 >= self.min_count();
                rows += usize::from(is_admitted);
                counts += usize::from(!is_admitted && slot == ABSENT);
            }
        }
        let bytes = |store: &Store, more: usize| {
            more.saturating_sub(store.spare()) as u64 * store.slot_bytes()
        };
        bytes(&self.rows, rows) + bytes(&self.counts, counts)
    }

    /// Why the table cannot grow by `growth`, once other tables have taken `others` of the server's
    /// memory, if it cannot.
    pub(crate) fn refusal(&self, growth: u64, others: u64) -> Option<String> {
        let growth = growth.min(self.budget.room(WhenFull::Evict, self.bytes(), others));
        let room = self.budget.room(WhenFull::Refuse, self.bytes(), others);
        (growth > room).then(|| {
            format!(
                "table {:?} is full: it needs {growth} more bytes on this shard, and the memory cap \
                 leaves {room}; raise the cap, let it evict, or set a min_count or a max_age",
                self.spec.name()
            )
        })
    }

    /// Counts a sighting of those of the distinct `ids` that have no slot, and gives one to each
    /// that now deserves a row.
    pub(super) fn admit(&mut self, ids: &[u64], slots: &mut [u32]) -> io::Result<()> {
        let (mut positions, mut newcomers) = absent_ids(ids, slots);
        if self.min_count() > 1.0 {
            let verdicts = self.sight(&newcomers)?;
            let judged = positions.into_iter().zip(newcomers).zip(verdicts);
            (positions, newcomers) =
                judged.filter(|judged| judged.1).map(|judged| judged.0).unzip();
        }
        let created = self.create_rows(&newcomers, &self.initial_weights(&newcomers))?;
        for (position, slot) in positions.into_iter().zip(created) {
            slots[position as usize] = slot;
        }
        Ok(())
    }

    /// Counts a sighting of each of the distinct, absent `ids`, and says which now deserve a row.
    fn sight(&mut self, ids: &[u64]) -> io::Result<Vec<bool>> {
        let mut slots = self.counts.find_to_change(ids, &self.executor);
        let (_, unseen) = absent_ids(ids, &slots);
        let mut admitted = vec![false; ids.len()];
        for (at, slot) in slots.iter_mut().enumerate().filter(|(_, slot)| **slot != ABSENT) {
            self.counts.slab[*slot as usize] += 1.0;
            admitted[at] = self.sightings(*slot) >= self.min_count();
            if admitted[at] {
                self.counts.remove(ids[at], std::mem::replace(slot, ABSENT));
            }
        }
        self.counts.touch(&slots);

        let share = self.budget.room_for_counts(self.counts.bytes());
        let (before, evicts) = (self.bytes(), self.budget.has(WhenFull::Evict));
        let room = self.budget.room(WhenFull::Evict, before, 0).min(share);
        let created = create_within(&mut self.counts, &unseen, room, evicts)?;
        self.budget.charge_counts(self.bytes() - before);
        created.iter().for_each(|&slot| self.counts.slab[slot as usize] = 1.0);
        self.counts.touch(&created);
        Ok(admitted)
    }

    /// Gives distinct, absent ids rows with these weights and fresh state, and returns the slots.
    /// Under a cap that evicts, the last ids may get none.
    pub(super) fn create_rows(&mut self, ids: &[u64], weights: &[f32]) -> io::Result<Vec<u32>> {
        let (before, evicts) = (self.bytes(), self.budget.has(WhenFull::Evict));
        let room = self.budget.room(WhenFull::Evict, before, 0);
        let removals = self.rows.removals;
        let slots = create_within(&mut self.rows, ids, room, evicts)?;
        self.note_evicted(self.rows.removals - removals);
        self.budget.charge(self.bytes() - before);
        self.reset(&slots, &weights[..slots.len() * self.spec.width]);
        Ok(slots)
    }

    /// A full table evicts in every step, so only the first loss and each doubling are logged.
    fn note_evicted(&mut self, rows: u64) {
        let before = self.evicted;
        self.evicted += rows;
        if self.evicted.checked_ilog2() > before.checked_ilog2() {
            let (table, rows_so_far) = (self.spec.name(), self.evicted);
            tracing::warn!(?table, rows_so_far, "evicted rows at the memory cap");
        }
    }

    /// Gives rows these weights and fresh optimizer state.
    fn reset(&mut self, slots: &[u32], weights: &[f32]) {
        let (width, stride, slab) = (self.spec.width, self.spec.stride, &mut *self.rows.slab);
        scatter(weights, width, slots, stride, slab);
        for &slot in slots {
            let state = &mut slab[slot as usize * stride..][width..stride];
            let (accumulators, others) = state.split_at_mut(self.spec.accumulators);
            accumulators.fill(self.spec.declared.initial_accumulator);
            others.fill(0.0);
        }
    }
}
