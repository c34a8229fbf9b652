//! The slots that the workers' last reads of a table found.
//!
//! Workers send gradients for just the ids that they read. The merged gradient has those in rank
//! order, without the repeats, so one walk over the reads spares the update its trip through the index.

use std::collections::BTreeMap;
use std::collections::btree_map::IntoValues;

use crate::records::Records;

/// Bounds the memory that a table keeps for this.
const MOST_IDS: usize = 1 << 20;

/// A table's size and removals. While both stay, so does its index.
type Stamp = (usize, u64);

#[derive(Default)]
struct Read {
    ids: Vec<u64>,
    slots: Vec<u32>,
}

#[derive(Default)]
pub(super) struct SlotCache {
    by_worker: BTreeMap<u32, Read>,
    ids: usize,
    stamp: Stamp,
}

/// One update's way through the reads.
pub(super) struct Walk {
    read: Read,
    passed: usize,
    later: IntoValues<u32, Read>,
}

fn stamp(rows: &Records) -> Stamp {
    (rows.len(), rows.removals)
}

impl SlotCache {
    pub(super) fn insert(&mut self, rows: &Records, worker: u32, ids: &[u64], slots: Vec<u32>) {
        if self.stamp != stamp(rows) {
            *self = Self { stamp: stamp(rows), ..Self::default() };
        }
        self.ids -= self.by_worker.remove(&worker).map_or(0, |earlier| earlier.ids.len());
        if self.ids + ids.len() <= MOST_IDS && !rows.tracks_age() {
            self.ids += ids.len();
            self.by_worker.insert(worker, Read { ids: ids.to_vec(), slots });
        }
    }

    /// Empties the cache. Rows that the update itself creates are for ids that it has passed.
    pub(super) fn walk(&mut self, rows: &Records) -> Walk {
        let cache = std::mem::take(self);
        let reads = if cache.stamp == stamp(rows) { cache.by_worker } else { BTreeMap::new() };
        Walk { read: Read::default(), passed: 0, later: reads.into_values() }
    }
}

impl Walk {
    /// The slots of the update's next `ids`, if the rest of the reads has them in this order.
    pub(super) fn next_slots(&mut self, ids: &[u64]) -> Option<Vec<u32>> {
        let mut slots = vec![0; ids.len()];
        let mut found = 0;
        while found < ids.len() {
            if self.passed == self.read.ids.len() {
                self.read = self.later.next()?;
                self.passed = 0;
            }
            // No more than are missing, so the loop needs no other end.
            let end = self.read.ids.len().min(self.passed + ids.len() - found);
            let rest = self.passed..end;
            for (&id, &slot) in self.read.ids[rest.clone()].iter().zip(&self.read.slots[rest]) {
                slots[found] = slot;
                found += usize::from(id == ids[found]);
            }
            self.passed = end;
        }
        Some(slots)
    }
}
