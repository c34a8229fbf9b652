//! The slots that the last read of a table found.
//!
//! A lone worker sends gradients for just the ids that it read, in their order, and so spares the
//! update its trip through the index.

use crate::records::Records;

/// Bounds the memory that a table keeps for this.
const MOST_IDS: usize = 1 << 20;

#[derive(Default)]
pub(super) struct SlotCache {
    ids: Vec<u64>,
    slots: Vec<u32>,
    /// The table's size and removals at the time. While both stay, so does its index.
    stamp: (usize, u64),
    /// How many of the ids the update has passed.
    used: usize,
}

impl SlotCache {
    pub(super) fn insert(&mut self, rows: &Records, ids: &[u64], slots: Vec<u32>) {
        if ids.len() <= MOST_IDS && !rows.tracks_age() {
            *self = Self { ids: ids.to_vec(), slots, stamp: (rows.len(), rows.removals), used: 0 };
        }
    }

    /// The slots of the update's next `ids`, if they are the next that were read. Rows that the
    /// update itself has created since are for other ids.
    pub(super) fn next_slots(&mut self, rows: &Records, ids: &[u64]) -> Option<Vec<u32>> {
        let next = self.used..self.used + ids.len();
        if self.used == 0 && self.stamp != (rows.len(), rows.removals) {
            self.ids.clear();
        }
        self.used = next.end;
        (self.ids.get(next.clone())? == ids).then(|| self.slots[next].to_vec())
    }
}
