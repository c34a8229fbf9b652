//! An open-addressing map from id to slot in which a look-up reads about one cache line.

use std::hint::select_unpredictable;
use std::io;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rowferry_kernels::{ABSENT, mix64, prefetch};

use crate::pages::Pages;

/// The ids are spread evenly over this many positions, by which an index can be walked in parts.
pub(crate) const HASHES: u64 = 1 << 32;
/// How many ids ahead an entry is requested from memory.
pub(super) const LOOK_AHEAD: usize = 24;

const WAYS: usize = 5;
/// Entries per bucket, on average, at which the map is full.
const FULL: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Bucket {
    ids: [u64; WAYS],
    /// Each slot plus 1, so that 0 means unused and no id has to be reserved for that.
    slots: [u32; WAYS],
    /// The marks of the entries that found this bucket full and moved on. A search stops where its
    /// own mark is missing.
    marks: u16,
    /// How many such entries there are.
    passed: u16,
}

impl Bucket {
    /// The ways in use, which come first.
    #[inline]
    fn len(&self) -> usize {
        self.slots.iter().map(|&slot| usize::from(slot != 0)).sum()
    }

    fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        (0..self.len()).map(|way| (self.ids[way], self.slots[way] - 1))
    }

    /// The slot of `id`, or [`ABSENT`].
    #[inline]
    fn slot_of(&self, id: u64) -> u32 {
        // Whether and where an id is found cannot be predicted, so nothing here branches. An
        // unused way holds id 0 and slot 0, and adds nothing.
        let hit = |way: usize| select_unpredictable(self.ids[way] == id, self.slots[way], 0);
        (0..WAYS).fold(0, |slot, way| slot | hit(way)).wrapping_sub(1)
    }
}

#[inline]
fn mark(hash: u64) -> u16 {
    1 << (hash >> 32 & 15)
}

#[inline]
fn home(hash: u64, buckets: usize) -> usize {
    ((u64::from(hash as u32) * buckets as u64) >> 32) as usize
}

static NO_ENTRIES: [Bucket; 1] = [Bucket { ids: [0; WAYS], slots: [0; WAYS], marks: 0, passed: 0 }];

/// A map, opened for reading.
#[derive(Clone, Copy)]
pub(super) struct View<'a>(&'a [Bucket]);

impl<'a> View<'a> {
    /// The first step of a search, which does not touch the map's memory yet.
    #[inline]
    pub(super) fn probe(self, hash: u64) -> Probe<'a> {
        Probe { bucket: &self.0[home(hash, self.0.len())], mark: mark(hash) }
    }

    /// The slot of `id`, or [`ABSENT`].
    pub(super) fn find(self, id: u64, hash: u64) -> u32 {
        let (before, from_home) = self.0.split_at(home(hash, self.0.len()));
        let mut buckets = from_home.iter().chain(before);
        buckets.find_map(|bucket| Probe { bucket, mark: mark(hash) }.resolve(id)).unwrap_or(ABSENT)
    }
}

/// One bucket in which an id may be.
pub(super) struct Probe<'a> {
    bucket: &'a Bucket,
    mark: u16,
}

impl Probe<'_> {
    #[inline]
    pub(super) fn prefetch(&self) {
        prefetch(self.bucket);
    }

    #[inline]
    pub(super) fn prefetch_next(&self) {
        prefetch(std::ptr::from_ref(self.bucket).wrapping_add(1));
    }

    /// The slot of `id` or [`ABSENT`], unless the search has to go on to the next bucket.
    #[inline]
    pub(super) fn resolve(&self, id: u64) -> Option<u32> {
        let slot = self.bucket.slot_of(id);
        (select_unpredictable(slot == ABSENT, self.bucket.marks & self.mark, 0) == 0)
            .then_some(slot)
    }
}

pub(super) struct Buckets {
    buckets: Pages<Bucket>,
    pub len: usize,
    /// How many entries fit.
    pub room: usize,
}

impl Buckets {
    pub(super) fn show_to_forks(&self) {
        self.buckets.show_to_forks();
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.buckets)
    }

    pub(super) const fn empty() -> Self {
        Self { buckets: Pages::empty(), len: 0, room: 0 }
    }

    /// An empty map for about `entries`, which is full at `percent` of the usual load. It never grows.
    pub(super) fn with_room(entries: usize, percent: usize) -> io::Result<Self> {
        let buckets: Pages<Bucket> = Pages::filled(entries.div_ceil(FULL).max(1))?;
        Ok(Self { room: (buckets.len() * FULL * percent).div_ceil(100), buckets, len: 0 })
    }

    /// How many entries fit at a pinch, with slow searches.
    pub(super) fn max_room(&self) -> usize {
        self.room.max(self.buckets.len() * WAYS * 9 / 10)
    }

    #[inline]
    pub(super) fn view(&self) -> View<'_> {
        View(if self.buckets.is_empty() { &NO_ENTRIES } else { &self.buckets })
    }

    /// Asks for the bucket of `hash` and the next, into which an entry may overflow.
    #[inline]
    pub(super) fn prefetch(&self, hash: u64) {
        let probe = self.view().probe(hash);
        probe.prefetch();
        probe.prefetch_next();
    }

    /// Adds an id that is absent, if there is room.
    #[inline(always)]
    pub(super) fn insert(&mut self, id: u64, hash: u64, slot: u32) {
        let buckets = &mut *self.buckets;
        let mut at = home(hash, buckets.len());
        while buckets[at].slots[WAYS - 1] != 0 {
            buckets[at].marks |= mark(hash);
            buckets[at].passed = buckets[at].passed.saturating_add(1);
            at = if at + 1 == buckets.len() { 0 } else { at + 1 };
        }
        let bucket = &mut buckets[at];
        let way = bucket.len();
        bucket.ids[way] = id;
        bucket.slots[way] = slot + 1;
        self.len += 1;
    }

    /// Removes an id that is present.
    pub(super) fn remove(&mut self, id: u64, hash: u64) {
        let buckets = &mut *self.buckets;
        let (before, from_home) = buckets.split_at_mut(home(hash, buckets.len()));
        for bucket in from_home.iter_mut().chain(before) {
            if let Some(way) = bucket.ids[..bucket.len()].iter().position(|&held| held == id) {
                let last = bucket.len() - 1;
                bucket.ids[way] = bucket.ids[last];
                bucket.slots[way] = bucket.slots[last];
                bucket.ids[last] = 0;
                bucket.slots[last] = 0;
                self.len -= 1;
                return;
            }
            // A count that has overflowed stays, which costs only time.
            bucket.passed -= u16::from(bucket.passed < u16::MAX);
            if bucket.passed == 0 {
                bucket.marks = 0;
            }
        }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.buckets.iter().flat_map(Bucket::entries)
    }

    /// Shows all ids and slots, many at a time.
    pub(super) fn for_each_block(&self, mut take: impl FnMut(&[u64], &[u32])) {
        const BLOCK: usize = 128;
        let mut ids = [0; BLOCK * WAYS];
        let mut slots = [0; BLOCK * WAYS];
        for block in self.buckets.chunks(BLOCK) {
            // Copying every way and keeping some spares a branch that cannot be predicted.
            let mut count = 0;
            for bucket in block {
                ids[count..][..WAYS].copy_from_slice(&bucket.ids);
                slots[count..][..WAYS]
                    .copy_from_slice(&bucket.slots.map(|slot| slot.wrapping_sub(1)));
                count += bucket.len();
            }
            take(&ids[..count], &slots[..count]);
        }
    }

    /// The entries whose hashes' low 32 bits are in `span`, which is not empty.
    pub(super) fn entries_in(&self, span: Range<u64>) -> impl Iterator<Item = (u64, u32)> {
        let View(buckets) = self.view();
        let first = home(span.start, buckets.len());
        let last = home(span.end - 1, buckets.len());
        let from = |start: usize| buckets[start..].iter().chain(&buckets[..start]);
        let overflow = from(last).take_while(|bucket| bucket.passed > 0).count();
        let entries = from(first).take(last - first + 1 + overflow).flat_map(Bucket::entries);
        entries.filter(move |&(id, _)| span.contains(&u64::from(mix64(id) as u32)))
    }
}
