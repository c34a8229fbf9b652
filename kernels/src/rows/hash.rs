//! The integer hash behind ids.

/// The SplitMix64 finalizer: a bijection in which every input bit affects every output bit.
///
/// Stored tables depend on its values, so it must never change. It maps 0 to 0.
#[inline]
pub fn mix64(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}
