//! The one copy on the way in: from bytes at any address to the end of a typed vector.

use std::mem::MaybeUninit;
use std::slice;

use bytemuck::Pod;
use bytes::Buf;

/// Moves `count` values from `source`, which must hold that many, to the end of `out`.
///
/// A value may straddle chunks. Writing to spare capacity saves a pass that fills it with zeros.
pub(crate) fn append<T: Pod>(source: &mut impl Buf, count: usize, out: &mut Vec<T>) {
    out.reserve(count);
    let spare = &mut out.spare_capacity_mut()[..count];
    // SAFETY: these are exactly the bytes of `spare`, which is borrowed mutably and not used again,
    // and `MaybeUninit<u8>` asks nothing of their alignment or contents.
    let mut unfilled: &mut [MaybeUninit<u8>] =
        unsafe { slice::from_raw_parts_mut(spare.as_mut_ptr().cast(), size_of_val(spare)) };
    while !unfilled.is_empty() {
        let chunk = source.chunk();
        assert!(!chunk.is_empty(), "the buffer ended {} bytes early", unfilled.len());
        let (now, later) = unfilled.split_at_mut(chunk.len().min(unfilled.len()));
        now.write_copy_of_slice(&chunk[..now.len()]);
        source.advance(now.len());
        unfilled = later;
    }
    // SAFETY: the capacity was reserved, the loop wrote every byte of `count` more values, and any
    // bytes make a valid `Pod`.
    unsafe { out.set_len(out.len() + count) };
}
