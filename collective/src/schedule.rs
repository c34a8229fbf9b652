//! Who handles which part of a buffer, and when. Pure arithmetic on lengths.

use std::ops::Range;

/// Slices start on cache lines, so that two ranks never write to the same one.
const CACHE_LINE: usize = 64;

/// Cuts `0..len` into consecutive ranges of at most `size`.
pub fn chunks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// The part of `range` that lies within `0..len`.
pub fn clip(range: &Range<usize>, len: usize) -> Range<usize> {
    range.start.min(len)..range.end.min(len)
}

/// The bytes of a buffer of `len` bytes that `owner` reduces when `owners` share the work.
pub fn slice_of(len: usize, owner: usize, owners: usize) -> Range<usize> {
    let lines = len.div_ceil(CACHE_LINE);
    let bound = |owner: usize| len.min(lines * owner / owners * CACHE_LINE);
    bound(owner)..bound(owner + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_covers(ranges: impl Iterator<Item = Range<usize>>, len: usize) {
        let mut next = 0;
        for range in ranges {
            assert_eq!(range.start, next);
            assert!(range.end >= range.start);
            next = range.end;
        }
        assert_eq!(next, len);
    }

    const LENGTHS: [usize; 8] = [0, 1, 63, 64, 65, 1000, 409_598 * 4, ((1 << 31) + 5) * 4];

    #[test]
    fn chunks_cover_any_length_exactly() {
        for len in LENGTHS {
            assert_covers(chunks(len, 1 << 20), len);
            assert!(chunks(len, 1 << 20).all(|chunk| (1..=1 << 20).contains(&chunk.len())));
        }
    }

    #[test]
    fn slices_cover_any_length_evenly_and_never_split_an_element() {
        for len in LENGTHS {
            for owners in 1..=9 {
                let slices = || (0..owners).map(|owner| slice_of(len, owner, owners));
                assert_covers(slices(), len);
                assert!(slices().all(|slice| slice.len() <= len / owners + 2 * CACHE_LINE));
                assert!(slices().all(|slice| slice.start % 8 == 0 || slice.start == len));
            }
        }
    }
}
