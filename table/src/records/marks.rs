//! One bit for each slot.

use rowferry_kernels::ABSENT;

#[derive(Default)]
pub(super) struct Marks(Vec<u64>);

impl Marks {
    /// `slots` are below `slot_count`, or `ABSENT`.
    pub(super) fn set(&mut self, slots: &[u32], slot_count: usize) {
        self.0.resize(slot_count.div_ceil(64), 0);
        for &slot in slots.iter().filter(|&&slot| slot != ABSENT) {
            self.0[slot as usize / 64] |= 1 << (slot % 64);
        }
    }

    pub(super) fn clear(&mut self, slots: &[u32]) {
        for &slot in slots {
            if let Some(marks) = self.0.get_mut(slot as usize / 64) {
                *marks &= !(1 << (slot % 64));
            }
        }
    }

    pub(super) fn has(&self, slot: u32) -> bool {
        self.0.get(slot as usize / 64).is_some_and(|marks| marks >> (slot % 64) & 1 == 1)
    }
}
