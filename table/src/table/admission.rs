//! Which absent ids get a row: those seen often enough, as far as memory allows.

use std::io;

use rowferry_kernels::{ABSENT, scale, scatter};

use super::rows::Table;
use crate::budget::WhenFull;
use crate::records::{Records, absent_ids};

impl Table {
    /// The bytes that the table would grow by to give the distinct `ids` their rows or, if
    /// `is_update`, their counts. It is 0 where no cap would refuse them.
    pub fn growth<'a>(
        &self,
        ids: impl Iterator<Item = &'a [u64]>,
        is_update: bool,
    ) -> io::Result<u64> {
        if !self.budget.has(WhenFull::Refuse) {
            return Ok(0);
        }
        let mut rows = 0;
        let mut counts = 0usize;
        for ids in ids.flat_map(|ids| ids.chunks(self.block_rows())) {
            let (_, absent) = absent_ids(ids, &self.rows.find(ids));
            let slots = self.counts.find(&absent);
            let mut seen = vec![0.0; slots.len()];
            self.counts.gather(&slots, 1, &mut seen)?;
            for (slot, seen) in slots.into_iter().zip(seen) {
                let is_admitted = !is_update || seen + 1.0 >= self.spec.min_count as f32;
                rows += usize::from(is_admitted);
                counts += usize::from(!is_admitted && slot == ABSENT);
            }
        }
        let bytes = |store: &Records, more: usize| {
            more.saturating_sub(store.spare()) as u64 * store.slot_bytes()
        };
        Ok(bytes(&self.rows, rows) + bytes(&self.counts, counts))
    }

    /// Why the table cannot grow by `growth`, once other tables have taken `others` of the server's
    /// memory, if it cannot.
    pub fn refusal(&self, growth: u64, others: u64) -> Option<String> {
        let growth = growth.min(self.budget.room(WhenFull::Evict, self.bytes(), others));
        let room = self.budget.room(WhenFull::Refuse, self.bytes(), others);
        let name = &self.spec.name;
        (growth > room).then(|| {
            format!(
                "table {name:?} is full: it needs {growth} more bytes on this shard, and the memory \
                 cap leaves {room}; raise the cap, let it spill or evict, or set a min_count or a max_age"
            )
        })
    }

    /// Counts those of the distinct `ids` that have no slot, and gives one to each
    /// that now deserves a row.
    pub(super) fn admit(&mut self, ids: &[u64], slots: &mut [u32]) -> io::Result<()> {
        let (mut positions, mut new_ids) = absent_ids(ids, slots);
        if self.spec.min_count > 1 {
            let admitted = self.count(&new_ids)?;
            let candidates = positions.into_iter().zip(new_ids).zip(admitted);
            (positions, new_ids) =
                candidates.filter_map(|(pair, is_admitted)| is_admitted.then_some(pair)).unzip();
        }
        let created = self.create_rows(&new_ids)?;
        for (position, slot) in positions.into_iter().zip(created) {
            slots[position as usize] = slot;
        }
        Ok(())
    }

    /// Counts each of the distinct, absent `ids`, and says which now deserve a row.
    fn count(&mut self, ids: &[u64]) -> io::Result<Vec<bool>> {
        let mut slots = self.counts.find_to_change(ids, &self.resources.executor);
        let (_, unseen) = absent_ids(ids, &slots);
        let mut admitted = vec![false; ids.len()];
        self.counts.store.write(&slots, &mut |counts, places| {
            for (at, &place) in places.iter().enumerate().filter(|(_, place)| **place != ABSENT) {
                counts[place as usize] += 1.0;
                admitted[at] = counts[place as usize] >= self.spec.min_count as f32;
            }
        })?;
        for at in (0..ids.len()).filter(|&at| admitted[at]) {
            self.counts.remove(ids[at], std::mem::replace(&mut slots[at], ABSENT));
        }
        self.counts.touch(&slots);

        let before = self.bytes();
        let share = self.budget.room_for_counts(self.counts.bytes());
        let room = self.budget.room(WhenFull::Evict, before, 0).min(share);
        let fitting = self.counts.make_room(unseen.len(), room);
        let created = self.counts.create(&unseen[..fitting], |counts, places| {
            for &place in places {
                counts[place as usize] = 1.0;
            }
        })?;
        self.budget.charge_counts(self.bytes() - before);
        self.counts.touch(&created);
        Ok(admitted)
    }

    /// Gives distinct, absent ids the rows that they read as, and returns the slots. Under a cap that
    /// evicts, the last ids may get none.
    pub(super) fn create_rows(&mut self, ids: &[u64]) -> io::Result<Vec<u32>> {
        self.store_records(ids, &self.new_records(ids))
    }

    /// The records that ids with no row stand for.
    pub(super) fn new_records(&self, ids: &[u64]) -> Vec<f32> {
        let mut records = self.fresh_records(&self.initial_weights(ids));
        // Weight decay has given such a row a velocity.
        let velocity = self.unstored_drift().mw as f32;
        if velocity != 0.0 {
            let mut velocities = self.spec.drawn_weights(ids);
            scale(&mut velocities, velocity);
            let width = self.spec.width;
            for (record, own) in records.chunks_mut(self.rows.stride).zip(velocities.chunks(width))
            {
                record[width..2 * width].copy_from_slice(own);
            }
        }
        records
    }

    /// Records with these weights and fresh state, which are up to date.
    pub(super) fn fresh_records(&self, weights: &[f32]) -> Vec<f32> {
        self.spec.fresh_records(weights, self.history.len())
    }

    /// Like `create_rows`, with these records.
    pub(super) fn store_records(&mut self, ids: &[u64], records: &[f32]) -> io::Result<Vec<u32>> {
        let before = self.bytes();
        let removals = self.rows.removals;
        let fitting = self.rows.make_room(ids.len(), self.budget.room(WhenFull::Evict, before, 0));
        self.note_evicted(self.rows.removals - removals);
        let stride = self.rows.stride;
        let slots = self.rows.create(&ids[..fitting], |values, places| {
            scatter(&records[..fitting * stride], stride, places, stride, values);
        })?;
        self.budget.charge(self.bytes() - before);
        Ok(slots)
    }

    /// A full table evicts in every step, so only the first loss and each doubling are logged.
    fn note_evicted(&mut self, rows: u64) {
        let before = self.evicted;
        self.evicted += rows;
        if self.evicted.checked_ilog2() > before.checked_ilog2() {
            let table = &self.spec.name;
            let rows_so_far = self.evicted;
            tracing::warn!(?table, rows_so_far, "evicted rows at the memory cap");
        }
    }
}
