//! The map from id to slot for one shard of one table, looked up a batch at a time.

use std::io;
use std::ops::Range;

use rowferry_kernels::mix64;

use super::buckets::Buckets;
use crate::placement::{PARTITIONS, partition_of_hash};

/// Runs of partitions share a segment, which grows alone. More segments would shorten each pause
/// for growth, but leave each too small for huge pages.
const MOST_SEGMENTS: usize = 64;
/// How many ids ahead a bucket is requested from memory.
const LOOK_AHEAD: usize = 16;

pub(super) struct Index {
    segments: Vec<Buckets>,
    segment_of_partition: Box<[u8; PARTITIONS]>,
}

impl Index {
    pub(super) fn new(partitions: Range<usize>) -> Self {
        let count = partitions.len().min(MOST_SEGMENTS);
        let mut segment_of_partition = Box::new([0; PARTITIONS]);
        for (offset, segment) in segment_of_partition[partitions.clone()].iter_mut().enumerate() {
            *segment = (offset * count / partitions.len()) as u8;
        }
        // Segments fill at the same rate. First sizes spread over one growth factor keep them from
        // all growing in the same step.
        let segments = (0..count).map(|segment| Buckets::new(42 + 22 * segment / count)).collect();
        Self { segments, segment_of_partition }
    }

    #[inline]
    fn segment_of(&self, hash: u64) -> usize {
        self.segment_of_partition[partition_of_hash(hash)].into()
    }

    #[inline]
    fn prefetch(&self, id: Option<&u64>) {
        if let Some(hash) = id.copied().map(mix64) {
            self.segments[self.segment_of(hash)].prefetch(hash);
        }
    }

    /// The slot of each id, or `ABSENT`.
    pub(super) fn find(&self, ids: &[u64]) -> Vec<u32> {
        let find = |(position, &id): (usize, &u64)| {
            self.prefetch(ids.get(position + LOOK_AHEAD));
            let hash = mix64(id);
            self.segments[self.segment_of(hash)].find(id, hash)
        };
        ids.iter().enumerate().map(find).collect()
    }

    /// Makes room for these ids, so that inserting them cannot fail.
    pub(super) fn reserve(&mut self, ids: &[u64]) -> io::Result<()> {
        let mut counts = [0; MOST_SEGMENTS];
        for &id in ids {
            counts[self.segment_of(mix64(id))] += 1;
        }
        self.segments.iter_mut().zip(counts).try_for_each(|(segment, more)| segment.reserve(more))
    }

    /// Adds distinct ids that are absent, after [`Self::reserve`].
    pub(super) fn insert(&mut self, ids: &[u64], slots: &[u32]) {
        for (position, (&id, &slot)) in ids.iter().zip(slots).enumerate() {
            self.prefetch(ids.get(position + LOOK_AHEAD));
            let hash = mix64(id);
            let segment = self.segment_of(hash);
            self.segments[segment].insert(id, hash, slot);
        }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.segments.iter().flat_map(Buckets::entries)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rowferry_kernels::ABSENT;

    use super::*;

    #[test]
    fn agrees_with_a_hash_map_while_it_grows() {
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
        }
        assert!(index.find(&ids).iter().zip(&ids).all(|(slot, id)| *slot == model[id]));
        assert_eq!(index.entries().collect::<HashMap<_, _>>(), model);
    }
}
