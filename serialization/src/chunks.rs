//! Bytes that lie in several places, shared and read without joining them.

use bytemuck::Pod;
use bytes::{Buf, Bytes};

/// Shares `values` as bytes, without a copy.
pub fn bytes_of<T: Pod + Send>(values: Vec<T>) -> Bytes {
    share(values, |values| bytemuck::cast_slice(values))
}

/// Shares the bytes that `view` finds in `owner`, which lives until their last clone is dropped.
pub(crate) fn share<T: Send + 'static>(owner: T, view: fn(&T) -> &[u8]) -> Bytes {
    struct Viewed<T>(T, fn(&T) -> &[u8]);

    impl<T> AsRef<[u8]> for Viewed<T> {
        fn as_ref(&self) -> &[u8] {
            (self.1)(&self.0)
        }
    }

    Bytes::from_owner(Viewed(owner, view))
}

/// A reading position in a borrowed list of chunks.
pub(crate) struct Cursor<'a> {
    /// Empty only at the very end.
    current: &'a [u8],
    later: &'a [Bytes],
    remaining: usize,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(chunks: &'a [Bytes]) -> Self {
        let remaining = chunks.iter().map(Bytes::len).sum();
        let mut cursor = Self { current: &[], later: chunks, remaining };
        cursor.advance(0);
        cursor
    }
}

impl Buf for Cursor<'_> {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        self.current
    }

    fn advance(&mut self, mut count: usize) {
        self.remaining -= count;
        while count >= self.current.len()
            && let Some((next, later)) = self.later.split_first()
        {
            count -= self.current.len();
            self.current = next;
            self.later = later;
        }
        self.current = &self.current[count..];
    }
}
