//! The index of a table with a height: an array with a place for each id that the shard owns.

use std::io;
use std::ops::Range;

use rowferry_kernels::prefetch;

use super::buckets::{HASHES, LOOK_AHEAD};
use crate::pages::Pages;
use crate::placement::{PARTITIONS, id_at, partition_of};

/// The array may be resident even if few ids have rows. This keeps that to 256 MiB.
const MOST_PLACES: u64 = 1 << 26;

pub(crate) struct Direct {
    partitions: Range<usize>,
    places: usize,
    /// Each slot plus 1, so that 0 means absent. Empty until the first row comes.
    slots: Pages<u32>,
}

impl Direct {
    /// An index for ids below `height`, unless they are too many.
    pub(super) fn new(partitions: Range<usize>, height: u64) -> Option<Self> {
        let places = height.div_ceil(PARTITIONS as u64).checked_mul(partitions.len() as u64)?;
        let slots = Pages::empty();
        (places <= MOST_PLACES).then_some(Self { partitions, places: places as usize, slots })
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.slots)
    }

    /// Each block of consecutive ids has one id in every partition.
    #[inline]
    fn place(&self, id: u64) -> usize {
        id as usize / PARTITIONS * self.partitions.len() + partition_of(id) - self.partitions.start
    }

    pub(super) fn find(&self, ids: &[u64], found: &mut [u32]) {
        let slots = &*self.slots;
        for (place, &id) in found.iter_mut().zip(ids) {
            *place = self.place(id) as u32;
        }
        for at in 0..found.len() {
            if let Some(&place) = found.get(at + LOOK_AHEAD) {
                prefetch(slots.as_ptr().wrapping_add(place as usize));
            }
            found[at] = slots.get(found[at] as usize).unwrap_or(&0).wrapping_sub(1);
        }
    }

    pub(super) fn show_to_forks(&self) {
        self.slots.show_to_forks();
    }

    pub(super) fn reserve(&mut self) -> io::Result<()> {
        self.slots.grow_to(self.places)
    }

    /// Gives `id` a slot, or `ABSENT`.
    pub(super) fn set(&mut self, id: u64, slot: u32) {
        let place = self.place(id);
        self.slots[place] = slot.wrapping_add(1);
    }

    /// The places of a run share a cache line in each block.
    pub(super) fn runs(&self) -> Vec<Range<usize>> {
        let starts = self.partitions.clone().step_by(16);
        starts.map(|start| start..self.partitions.end.min(start + 16)).collect()
    }

    pub(super) fn visit(&self, run: Range<usize>, mut visit: impl FnMut(u64, u32)) {
        let blocks = self.slots[..self.places.min(self.slots.len())].chunks(self.partitions.len());
        for (block, slots) in blocks.enumerate() {
            for (partition, &slot) in run.clone().zip(&slots[run.start - self.partitions.start..]) {
                if slot != 0 {
                    visit(id_at(block as u64, partition), slot - 1);
                }
            }
        }
    }

    pub(super) fn entries_in(&self, span: Range<u64>) -> impl Iterator<Item = (u64, u32)> {
        let bound = |at: u64| (at * self.places.min(self.slots.len()) as u64 / HASHES) as usize;
        let places = bound(span.start)..bound(span.end);
        let slots = &*self.slots;
        places.filter(move |&place| slots[place] != 0).map(move |place| {
            let block = place / self.partitions.len();
            let offset = place % self.partitions.len();
            (id_at(block as u64, self.partitions.start + offset), slots[place] - 1)
        })
    }
}
