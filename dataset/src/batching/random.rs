//! The generator behind the shuffle and the demo. It is written out here because saved positions
//! and digests depend on every number it gives, and a dependency may change its stream.

use xxhash_rust::xxh3::xxh3_64;

/// SplitMix64.
pub(crate) struct Random(u64);

impl Random {
    /// Starts from the XXH3-64 of the key's little-endian bytes, so that near keys are unrelated.
    pub(crate) fn new(key: [u64; 3]) -> Random {
        Random(xxh3_64(key.map(u64::to_le_bytes).as_flattened()))
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.0)
    }

    /// Uniform in `0..bound`, with a bias of at most `bound` / 2^64.
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.next()) * bound as u128) >> 64) as usize
    }

    /// Uniform in [0, 1).
    pub(crate) fn unit(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Fisher–Yates, from the last item down.
    pub(crate) fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

pub(super) fn mix(state: u64) -> u64 {
    let mixed = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

/// A permutation of `0..length` that takes no memory: a Feistel network, applied until the result fits.
pub(super) struct Permutation {
    length: u64,
    half_bits: u32,
    keys: [u64; 6],
}

impl Permutation {
    pub(super) fn new(length: u64, mut random: Random) -> Permutation {
        let half_bits = length.next_power_of_two().ilog2().div_ceil(2);
        Permutation { length, half_bits, keys: std::array::from_fn(|_| random.next()) }
    }

    /// An index past the end stays where it is.
    pub(super) fn get(&self, mut index: u64) -> u64 {
        if index >= self.length {
            return index;
        }
        let mask = (1 << self.half_bits) - 1;
        loop {
            for key in self.keys {
                let low = index & mask;
                index = low << self.half_bits | (index >> self.half_bits ^ mix(low ^ key)) & mask;
            }
            if index < self.length {
                return index;
            }
        }
    }
}
