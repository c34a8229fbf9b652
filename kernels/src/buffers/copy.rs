//! A copy for memory that another core has just used.

use crate::simd::{dispatch, prefetch_ahead_in_stream};

const BLOCK: usize = 256;

/// Like `copy_from_slice`, but asks for both sides' cache lines well ahead. Between cores that is
/// much faster, since each line takes long to change hands.
pub fn copy(source: &[u8], target: &mut [u8]) {
    assert_eq!(source.len(), target.len(), "slices differ in length");
    dispatch!(move |_| {
        let whole = source.len() / BLOCK * BLOCK;
        for start in (0..whole).step_by(BLOCK) {
            prefetch_ahead_in_stream::<BLOCK>(source, start, false);
            prefetch_ahead_in_stream::<BLOCK>(target, start, true);
            target[start..][..BLOCK].copy_from_slice(&source[start..][..BLOCK]);
        }
        target[whole..].copy_from_slice(&source[whole..]);
    });
}
