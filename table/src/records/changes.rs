//! What has happened to records since their last checkpoint.

use rowferry_kernels::ABSENT;

#[derive(Default)]
pub(super) struct Changes {
    /// A bit for each slot that was written.
    marks: Vec<u64>,
    pub removed: Vec<u64>,
}

impl Changes {
    pub(super) fn mark(&mut self, slots: &[u32], slot_count: usize) {
        self.marks.resize(slot_count.div_ceil(64), 0);
        for &slot in slots.iter().filter(|&&slot| slot != ABSENT) {
            self.marks[slot as usize / 64] |= 1 << (slot % 64);
        }
    }

    pub(super) fn has(&self, slot: u32) -> bool {
        self.marks.get(slot as usize / 64).is_some_and(|marks| marks >> (slot % 64) & 1 == 1)
    }
}
