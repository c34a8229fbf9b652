//! The map from id to slot for one shard of one table, looked up a batch at a time.
//!
//! The index is a set of segments, each for a run of partitions. A full segment is rebuilt alone,
//! as two once it is large. So segments are big enough for huge pages, yet no step pauses long.

use std::io;
use std::ops::Range;

use rowferry_kernels::mix64;

use super::buckets::{Buckets, Probe, View};
use crate::placement::{PARTITIONS, partition_of_hash};

/// A segment that outgrows this many entries, about 5 MB of buckets, splits.
const SPLIT_ENTRIES: usize = if cfg!(test) { 10_000 } else { 300_000 };
/// How many ids ahead a bucket is requested from memory.
const LOOK_AHEAD: usize = 24;

/// The ids are spread evenly over this many positions, by which the index can be walked in parts.
pub(super) const HASHES: u64 = 1 << 32;
/// About the most that an entry of a large index takes: 16 bytes, and headroom.
pub(super) const ENTRY_BYTES: usize = 26;

pub(super) struct Index {
    segments: Vec<Segment>,
    segment_of_partition: Box<[u16; PARTITIONS]>,
    /// After one rebuild in a step, other full segments wait for a later step if they can.
    has_rebuilt: bool,
}

struct Segment {
    partitions: Range<usize>,
    buckets: Buckets,
}

impl Segment {
    /// An empty segment for `entries` and some more.
    fn with_headroom(partitions: Range<usize>, entries: usize) -> io::Result<Self> {
        // While the index is small, fewer rebuilds are worth more than its memory.
        let planned = if entries < SPLIT_ENTRIES / 3 { 3 * entries } else { entries + entries / 3 };
        // Segments fill at the same rate and are whole huge pages. Each is full at a load of its
        // own, or all would be rebuilt in the same step.
        let percent = 88 + mix64((partitions.start + entries) as u64) as usize % 21;
        Ok(Self { partitions, buckets: Buckets::with_room(planned, percent)? })
    }
}

impl Index {
    pub(super) fn new(partitions: Range<usize>) -> Self {
        let segments = vec![Segment { partitions, buckets: Buckets::empty() }];
        Self { segments, segment_of_partition: Box::new([0; PARTITIONS]), has_rebuilt: false }
    }

    pub(super) fn end_step(&mut self) {
        self.has_rebuilt = false;
    }

    #[inline]
    fn segment_of(&self, hash: u64) -> usize {
        self.segment_of_partition[partition_of_hash(hash)].into()
    }

    /// The slot of each id, or `ABSENT`.
    pub(super) fn find(&self, ids: &[u64]) -> Vec<u32> {
        let views: Vec<View<'_>> =
            self.segments.iter().map(|segment| segment.buckets.view()).collect();
        let view = |hash: u64| views[self.segment_of(hash)];
        let probes: Vec<Probe<'_>> =
            ids.iter().map(|&id| mix64(id)).map(|h| view(h).probe(h)).collect();
        probes.iter().take(LOOK_AHEAD).for_each(Probe::prefetch);
        let (mut slots, mut unsettled) = (vec![0; ids.len()], Vec::new());
        for (position, (probe, &id)) in probes.iter().zip(ids).enumerate() {
            probes.get(position + LOOK_AHEAD).into_iter().for_each(Probe::prefetch);
            match probe.settle(id) {
                Some(slot) => slots[position] = slot,
                None => {
                    probe.prefetch_next();
                    unsettled.push(position);
                }
            }
        }
        for position in unsettled {
            let hash = mix64(ids[position]);
            slots[position] = view(hash).find(ids[position], hash);
        }
        slots
    }

    /// Makes room for these ids, so that inserting them cannot fail.
    pub(super) fn reserve(&mut self, ids: &[u64]) -> io::Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let mut arrivals = [0; PARTITIONS];
        for &id in ids {
            arrivals[partition_of_hash(mix64(id))] += 1;
        }
        for number in 0..self.segments.len() {
            let Segment { partitions, buckets } = &self.segments[number];
            let room = if self.has_rebuilt { buckets.utmost_room() } else { buckets.room() };
            if buckets.len() + arrivals[partitions.clone()].iter().sum::<usize>() > room {
                self.rebuild(number, arrivals)?;
                self.has_rebuilt = true;
            }
        }
        Ok(())
    }

    /// Replaces a segment with one or two that have room for its entries and the arrivals.
    fn rebuild(&mut self, number: usize, mut entries: [usize; PARTITIONS]) -> io::Result<()> {
        let Segment { partitions, buckets } = &self.segments[number];
        let Range { start, end } = *partitions;
        let splits = buckets.len() > SPLIT_ENTRIES && partitions.len() > 1;
        let middle = if splits { start.midpoint(end) } else { end };
        if splits {
            buckets.entries().for_each(|(id, _)| entries[partition_of_hash(mix64(id))] += 1);
        } else {
            entries[start] += buckets.len();
        }
        let runs = [start..middle, middle..end].into_iter().filter(|run| !run.is_empty());
        let heirs = runs.map(|run| Segment::with_headroom(run.clone(), entries[run].iter().sum()));
        let mut heirs: Vec<Segment> = heirs.collect::<io::Result<_>>()?;
        buckets.entries().for_each(|(id, slot)| {
            let hash = mix64(id);
            heirs[usize::from(partition_of_hash(hash) >= middle)].buckets.insert(id, hash, slot);
        });
        self.segment_of_partition[middle..end].fill(self.segments.len() as u16);
        self.segments[number] = heirs.remove(0);
        self.segments.extend(heirs);
        Ok(())
    }

    /// Adds distinct ids that are absent, after [`Self::reserve`]. A `find` just before has brought
    /// their buckets into the cache.
    pub(super) fn insert(&mut self, ids: &[u64], slots: &[u32]) {
        for (&id, &slot) in ids.iter().zip(slots) {
            let hash = mix64(id);
            let segment = self.segment_of(hash);
            self.segments[segment].buckets.insert(id, hash, slot);
        }
    }

    /// Removes an id that is present.
    pub(super) fn remove(&mut self, id: u64) {
        let hash = mix64(id);
        let segment = self.segment_of(hash);
        self.segments[segment].buckets.remove(id, hash);
    }

    /// The entries in a part of `0..HASHES`. An id stays in its part however the index changes.
    pub(super) fn entries_in(&self, span: Range<u64>) -> impl Iterator<Item = (u64, u32)> {
        self.segments.iter().flat_map(move |segment| segment.buckets.entries_in(span.clone()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rowferry_kernels::ABSENT;

    use super::*;

    #[test]
    fn agrees_with_a_hash_map_while_it_grows_and_shrinks() {
        let mut index = Index::new(0..PARTITIONS);
        let mut model = HashMap::new();
        let spread = (0..150_000u64).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let ids: Vec<u64> = spread.chain(1..50_000).chain([u64::MAX, 1 << 63]).collect();
        for batch in ids.chunks(7001) {
            assert!(index.find(batch).iter().all(|&slot| slot == ABSENT));
            let slots: Vec<u32> = (model.len() as u32..).take(batch.len()).collect();
            index.reserve(batch).unwrap();
            index.insert(batch, &slots);
            model.extend(batch.iter().copied().zip(slots));
            for id in batch.iter().step_by(3) {
                index.remove(*id);
                model.remove(id);
            }
        }
        assert!(
            index
                .find(&ids)
                .iter()
                .zip(&ids)
                .all(|(slot, id)| slot == model.get(id).unwrap_or(&ABSENT))
        );
        assert!(index.segments.len() > 4);
        let spans = (0..777).map(|part| HASHES * part / 777..HASHES * (part + 1) / 777);
        let walked: Vec<_> = spans.flat_map(|span| index.entries_in(span)).collect();
        assert_eq!(walked.len(), model.len());
        assert_eq!(walked.into_iter().collect::<HashMap<_, _>>(), model);
    }
}
