//! One interface to both kinds of index.

use std::io;
use std::ops::Range;

use rowferry_kernels::ABSENT;

use super::direct::Direct;
use super::hashed::Hashed;
use crate::placement::PARTITIONS;

pub(crate) enum Index {
    Hashed(Hashed),
    Direct(Direct),
}

impl Index {
    /// An index for the ids in `partitions`. With a `height`, they are all below it.
    pub(crate) fn new(partitions: Range<usize>, height: Option<u64>) -> Self {
        match height.and_then(|height| Direct::new(partitions.clone(), height)) {
            Some(direct) => Self::Direct(direct),
            None => Self::Hashed(Hashed::new(partitions)),
        }
    }

    /// About the most that an entry of a large index takes.
    pub(crate) fn entry_bytes(&self) -> usize {
        match self {
            // 16 bytes, and headroom.
            Self::Hashed(_) => 26,
            Self::Direct(_) => size_of::<u32>(),
        }
    }

    /// What it takes now.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Hashed(index) => index.bytes(),
            Self::Direct(index) => index.bytes(),
        }
    }

    /// Writes the slot of each id, or `ABSENT`.
    pub(crate) fn find(&self, ids: &[u64], slots: &mut [u32]) {
        match self {
            Self::Hashed(index) => index.find(ids, slots),
            Self::Direct(index) => index.find(ids, slots),
        }
    }

    /// Makes room for these ids, so that inserting them cannot fail.
    pub(crate) fn reserve(&mut self, ids: &[u64]) -> io::Result<()> {
        match self {
            Self::Hashed(index) => index.reserve(ids),
            Self::Direct(index) => index.reserve(),
        }
    }

    /// Adds distinct ids that are absent, after [`Self::reserve`].
    pub(crate) fn insert(&mut self, ids: &[u64], slots: &[u32]) {
        match self {
            Self::Hashed(index) => index.insert(ids, slots),
            Self::Direct(index) => {
                for (&id, &slot) in ids.iter().zip(slots) {
                    index.set(id, slot);
                }
            }
        }
    }

    /// Removes an id that is present.
    pub(crate) fn remove(&mut self, id: u64) {
        match self {
            Self::Hashed(index) => index.remove(id),
            Self::Direct(index) => index.set(id, ABSENT),
        }
    }

    /// The entries in a part of `0..HASHES`. An id stays in its part however the index changes.
    pub(crate) fn entries_in(&self, span: Range<u64>) -> Vec<(u64, u32)> {
        match self {
            Self::Hashed(index) => index.entries_in(span).collect(),
            Self::Direct(index) => index.entries_in(span).collect(),
        }
    }

    /// Runs of partitions, in order, that `visit` can go through one at a time.
    pub(crate) fn runs(&self) -> Vec<Range<usize>> {
        match self {
            Self::Hashed(index) => index.runs(),
            Self::Direct(index) => index.runs(),
        }
    }

    /// Visits the id and slot of each entry in one of the runs, or in a part of one.
    pub(crate) fn visit(&self, run: Range<usize>, visit: impl FnMut(u64, u32)) {
        match self {
            Self::Hashed(index) => index.visit(run, visit),
            Self::Direct(index) => index.visit(run, visit),
        }
    }

    /// Gives an empty index room for this many entries in each partition.
    pub(crate) fn prepare(&mut self, entries: &[usize; PARTITIONS]) -> io::Result<()> {
        match self {
            Self::Hashed(index) => index.prepare(entries),
            Self::Direct(_) => Ok(()),
        }
    }

    pub(crate) fn show_to_forks(&self) {
        match self {
            Self::Hashed(index) => index.show_to_forks(),
            Self::Direct(index) => index.show_to_forks(),
        }
    }

    pub(crate) fn end_step(&mut self) {
        if let Self::Hashed(index) = self {
            index.has_rebuilt = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::index::HASHES;
    use crate::placement::partition_of;

    fn find(index: &Index, ids: &[u64]) -> Vec<u32> {
        let mut slots = vec![0; ids.len()];
        index.find(ids, &mut slots);
        slots
    }

    fn agrees_with_a_hash_map(mut index: Index, ids: &[u64]) {
        let mut model = HashMap::new();
        let mut next_slot = 0..;
        for batch in ids.chunks(7001) {
            assert!(find(&index, batch).iter().all(|&slot| slot == ABSENT));
            let slots: Vec<u32> = next_slot.by_ref().take(batch.len()).collect();
            index.reserve(batch).unwrap();
            index.insert(batch, &slots);
            model.extend(batch.iter().copied().zip(slots));
            for id in batch.iter().step_by(3) {
                index.remove(*id);
                model.remove(id);
            }
        }
        let expected = ids.iter().map(|id| model.get(id).copied().unwrap_or(ABSENT));
        assert!(find(&index, ids).into_iter().eq(expected));
        let spans = (0..777).map(|part| HASHES * part / 777..HASHES * (part + 1) / 777);
        let walked: Vec<_> = spans.flat_map(|span| index.entries_in(span)).collect();
        assert_eq!(walked.len(), model.len());
        assert_eq!(walked.into_iter().collect::<HashMap<_, _>>(), model);
    }

    #[test]
    fn a_hashed_index_agrees_with_a_hash_map_while_it_grows_and_shrinks() {
        let spread = (0..150_000u64).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let ids: Vec<u64> = spread.chain(1..50_000).chain([u64::MAX, 1 << 63]).collect();
        agrees_with_a_hash_map(Index::new(0..PARTITIONS, None), &ids);
    }

    #[test]
    fn a_direct_index_agrees_with_a_hash_map_on_any_run_of_partitions() {
        for (partitions, height) in [(0..PARTITIONS, 3), (342..683, 100_001), (1023..1024, 9000)] {
            let owned = (0..height).filter(|&id| partitions.contains(&partition_of(id)));
            let index = Index::new(partitions.clone(), Some(height));
            assert!(matches!(index, Index::Direct(_)));
            agrees_with_a_hash_map(index, &owned.collect::<Vec<_>>());
        }
    }
}
