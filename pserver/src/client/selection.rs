//! A batch's ids, deduplicated and grouped by shard.

use std::ops::Range;

use bytes::Bytes;
use rowferry_kernels::dedupe;
use rowferry_serialization::Shared;
use rowferry_table::shard_of;

/// The distinct ids of a batch, and the way back to the batch's own order.
#[derive(Debug)]
pub struct Selection {
    ids: Shared<u64>,
    /// Shard `s` owns `ids[bounds[s]..bounds[s + 1]]`.
    bounds: Vec<usize>,
    index: Vec<u32>,
}

impl Selection {
    /// Within a shard, ids keep the order in which they first appear.
    pub fn new(batch: &[u64], shards: usize) -> Self {
        let (ids, mut index) = dedupe(batch);
        if shards == 1 {
            return Self { bounds: vec![0, ids.len()], ids: ids.into(), index };
        }
        let mut places: Vec<u32> = ids.iter().map(|&id| shard_of(id, shards) as u32).collect();
        let mut bounds = vec![0; shards + 1];
        for &shard in &places {
            bounds[shard as usize + 1] += 1;
        }
        for shard in 0..shards {
            bounds[shard + 1] += bounds[shard];
        }
        let mut next = bounds.clone();
        let mut grouped = vec![0; ids.len()];
        for (place, id) in places.iter_mut().zip(ids) {
            let next = &mut next[*place as usize];
            grouped[*next] = id;
            *place = *next as u32;
            *next += 1;
        }
        for position in &mut index {
            *position = places[*position as usize];
        }
        Self { ids: grouped.into(), bounds, index }
    }

    pub fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// For each id of the batch, its position in [`Self::ids`].
    pub fn index(&self) -> &[u32] {
        &self.index
    }

    pub(super) fn shards(&self) -> usize {
        self.bounds.len() - 1
    }

    pub(super) fn of_shard(&self, shard: u32) -> Range<usize> {
        let shard = shard as usize;
        self.bounds[shard]..self.bounds[shard + 1]
    }

    pub(super) fn id_bytes(&self, rows: &Range<usize>) -> Bytes {
        self.ids.bytes(rows.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_distinct_id_goes_once_to_its_owner() {
        let batch: Vec<u64> = (0..3000u64).map(|n| (n * n % 701).wrapping_sub(5)).collect();
        for shards in 1..=5 {
            let selection = Selection::new(&batch, shards);
            let ids = selection.ids();
            assert_eq!(ids.len(), batch.iter().collect::<HashSet<_>>().len());
            assert!(selection.index().iter().map(|&at| ids[at as usize]).eq(batch.iter().copied()));
            for shard in 0..shards {
                assert!(
                    ids[selection.of_shard(shard as u32)]
                        .iter()
                        .all(|&id| shard_of(id, shards) == shard)
                );
            }
        }
    }
}
