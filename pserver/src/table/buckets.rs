//! An open-addressing map from id to slot in which a look-up reads about one cache line.

use std::io;

use bytemuck::{Pod, Zeroable};
use rowferry_kernels::{ABSENT, mix64, prefetch};

use super::pages::Pages;

const WAYS: usize = 5;
/// Entries per bucket, on average, past which the map grows.
const FULL: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Bucket {
    ids: [u64; WAYS],
    slots: [u32; WAYS],
    /// One bit for each way in use, so that no id has to be reserved for "empty".
    used: u8,
    padding: u8,
    /// How many entries found this bucket full and moved on. A search stops where it is 0.
    passed: u16,
}

impl Bucket {
    #[inline]
    fn way_of(&self, id: u64) -> Option<usize> {
        let equal = (0..WAYS).fold(0, |mask, way| mask | u8::from(self.ids[way] == id) << way);
        let found = equal & self.used;
        (found != 0).then(|| found.trailing_zeros() as usize)
    }
}

pub(super) struct Buckets {
    buckets: Pages<Bucket>,
    len: usize,
    first_size: usize,
}

impl Buckets {
    /// An empty map that takes `first_size` buckets when it gets its first entry.
    pub(super) fn new(first_size: usize) -> Self {
        Self { buckets: Pages::empty(), len: 0, first_size }
    }

    /// The low bits of the hash choose the bucket, since the high ones chose the shard.
    #[inline]
    fn home(hash: u64, buckets: usize) -> usize {
        ((u64::from(hash as u32) * buckets as u64) >> 32) as usize
    }

    #[inline]
    pub(super) fn prefetch(&self, hash: u64) {
        let buckets = &*self.buckets;
        if let Some(bucket) = buckets.get(Self::home(hash, buckets.len())) {
            prefetch(bucket);
        }
    }

    /// The slot of `id`, or [`ABSENT`].
    #[inline]
    pub(super) fn find(&self, id: u64, hash: u64) -> u32 {
        let buckets = &*self.buckets;
        let mut at = Self::home(hash, buckets.len());
        for _ in 0..buckets.len() {
            let bucket = &buckets[at];
            if let Some(way) = bucket.way_of(id) {
                return bucket.slots[way];
            }
            if bucket.passed == 0 {
                break;
            }
            at = if at + 1 == buckets.len() { 0 } else { at + 1 };
        }
        ABSENT
    }

    /// Makes room for `more` entries, so that inserting them cannot fail.
    pub(super) fn reserve(&mut self, more: usize) -> io::Result<()> {
        let needed = (self.len + more).div_ceil(FULL);
        if needed <= self.buckets.len() {
            return Ok(());
        }
        let mut size = self.buckets.len().max(self.first_size);
        while size < needed {
            size += size / 2;
        }
        let mut grown = Self { buckets: Pages::filled(size)?, len: 0, ..*self };
        for (id, slot) in self.entries() {
            grown.insert(id, mix64(id), slot);
        }
        *self = grown;
        Ok(())
    }

    /// Adds an id that is absent, after [`Self::reserve`].
    #[inline]
    pub(super) fn insert(&mut self, id: u64, hash: u64, slot: u32) {
        let buckets = &mut *self.buckets;
        let mut at = Self::home(hash, buckets.len());
        while buckets[at].used.trailing_ones() as usize == WAYS {
            buckets[at].passed = buckets[at].passed.saturating_add(1);
            at = if at + 1 == buckets.len() { 0 } else { at + 1 };
        }
        let bucket = &mut buckets[at];
        let way = bucket.used.trailing_ones() as usize;
        (bucket.ids[way], bucket.slots[way]) = (id, slot);
        bucket.used |= 1 << way;
        self.len += 1;
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.buckets.iter().flat_map(|bucket| {
            let ways = (0..WAYS).filter(|way| bucket.used & (1 << way) != 0);
            ways.map(|way| (bucket.ids[way], bucket.slots[way]))
        })
    }
}
