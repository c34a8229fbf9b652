//! Where an id lives. This is part of the protocol: clients and servers must agree on it.

use std::ops::Range;

use rowferry_kernels::mix64;

const PARTITION_BITS: u32 = 10;

/// Ids map to this many partitions whatever the shard count, which it also bounds.
pub const PARTITIONS: usize = 1 << PARTITION_BITS;

/// The partition of an id whose `mix64` is `hash`.
#[inline]
pub(crate) fn partition_of_hash(hash: u64) -> usize {
    (hash >> (u64::BITS - PARTITION_BITS)) as usize
}

/// The shard that owns `id` when there are `shards`.
#[inline]
pub fn shard_of(id: u64, shards: usize) -> usize {
    partition_of_hash(mix64(id)) * shards / PARTITIONS
}

/// The run of partitions that `shard` owns.
pub(crate) fn partitions_of(shard: usize, shards: usize) -> Range<usize> {
    let first = |shard: usize| (shard * PARTITIONS).div_ceil(shards);
    first(shard)..first(shard + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_match_an_independent_splitmix64() {
        let partitions = [0, 1, 2, 12_345, u64::MAX].map(|id| partition_of_hash(mix64(id)));
        assert_eq!(partitions, [0, 346, 879, 973, 723]);
    }

    #[test]
    fn every_id_falls_in_the_run_of_its_shard() {
        for shards in [1, 2, 3, 7, 256, 1000, PARTITIONS] {
            assert!((0..shards).all(|shard| !partitions_of(shard, shards).is_empty()));
            for id in 0..5000 {
                let run = partitions_of(shard_of(id, shards), shards);
                assert!(run.contains(&partition_of_hash(mix64(id))));
            }
        }
    }
}
