//! Where an id lives. This is part of the protocol: clients and servers must agree on it.

use std::ops::Range;

use rowferry_kernels::mix64;

const PARTITION_BITS: u32 = 10;

/// Ids map to this many partitions whatever the shard count, which it also bounds.
pub const PARTITIONS: usize = 1 << PARTITION_BITS;

/// Odd, so that multiplying by it permutes the partitions, and near 1024 over the golden ratio, so
/// that it spreads even a few neighbours.
const SPREAD: usize = 633;
const SPREAD_INVERSE: usize = 969;

#[inline]
fn first_partition(block: u64) -> usize {
    (mix64(block) >> (u64::BITS - PARTITION_BITS)) as usize
}

/// Each aligned block of 1,024 ids has one id in every partition, so that a table with a height can
/// number a shard's ids without gaps.
#[inline]
pub fn partition_of(id: u64) -> usize {
    (first_partition(id >> PARTITION_BITS) + id as usize % PARTITIONS * SPREAD) % PARTITIONS
}

/// The id that `block` has in `partition`.
pub(crate) fn id_at(block: u64, partition: usize) -> u64 {
    let offset = (PARTITIONS + partition - first_partition(block)) * SPREAD_INVERSE % PARTITIONS;
    block << PARTITION_BITS | offset as u64
}

/// The shard that owns `id` when there are `shards`.
#[inline]
pub fn shard_of(id: u64, shards: usize) -> usize {
    partition_of(id) * shards / PARTITIONS
}

/// The run of partitions that `shard` owns.
pub fn partitions_of(shard: usize, shards: usize) -> Range<usize> {
    let first = |shard: usize| (shard * PARTITIONS).div_ceil(shards);
    first(shard)..first(shard + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_match_an_independent_splitmix64() {
        let partitions = [0, 1, 2, 12_345, u64::MAX].map(partition_of);
        assert_eq!(partitions, [0, 633, 242, 463, 138]);
    }

    #[test]
    fn every_id_falls_in_the_run_of_its_shard() {
        for shards in [1, 2, 3, 7, 256, 1000, PARTITIONS] {
            assert!((0..shards).all(|shard| !partitions_of(shard, shards).is_empty()));
            for id in 0..5000 {
                let run = partitions_of(shard_of(id, shards), shards);
                assert!(run.contains(&partition_of(id)));
            }
        }
    }
}
