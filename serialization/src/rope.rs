//! A message in several buffers, so that its big payloads are never copied to join them.

use std::collections::VecDeque;

use bytes::buf::UninitSlice;
use bytes::{Buf, BufMut, Bytes, BytesMut};

/// Copying a shorter piece costs less than keeping track of it.
const SHORTEST_SHARED: usize = 16 << 10;
const WORD: usize = size_of::<u64>();

/// Bytes to read, in pieces. Cloning copies no payload.
#[derive(Clone, Debug, Default)]
pub struct Rope {
    /// None is empty.
    pieces: VecDeque<Bytes>,
    remaining: usize,
}

impl Rope {
    fn push(&mut self, piece: Bytes) {
        self.remaining += piece.len();
        if !piece.is_empty() {
            self.pieces.push_back(piece);
        }
    }

    /// Takes the first `len` bytes, in the pieces that they are in.
    ///
    /// # Panics
    /// If there are fewer.
    pub fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.remaining);
        let mut front = Self::default();
        while front.remaining < len {
            front.push(self.copy_to_bytes(self.chunk().len().min(len - front.remaining)));
        }
        front
    }

    /// The same bytes behind a list of their pieces, and padded so that each piece stays aligned
    /// when they all land in one buffer. Values can then be used where they lie.
    pub fn pack(self) -> Self {
        static PADDING: [u8; WORD] = [0; WORD];
        let lengths = self.pieces.iter().map(Bytes::len);
        let total = lengths.clone().map(|len| WORD + len.next_multiple_of(WORD)).sum::<usize>();
        let head = [2 * WORD + total, self.pieces.len()].into_iter().chain(lengths);
        let mut packed = Self::default();
        packed.push(head.flat_map(|word| (word as u64).to_le_bytes()).collect());
        for piece in self.pieces {
            let padding = piece.len().wrapping_neg() % WORD;
            packed.push(piece);
            packed.push(Bytes::from_static(&PADDING[..padding]));
        }
        packed
    }

    /// The length of what [`pack`](Self::pack) made, if `start` has enough of it to tell.
    pub fn packed_len(start: &[u8]) -> Option<usize> {
        Some(u64::from_le_bytes(*start.first_chunk()?) as usize)
    }

    /// Undoes [`pack`](Self::pack), and copies nothing.
    ///
    /// # Panics
    /// If `packed` is anything else.
    pub fn unpack(mut packed: Bytes) -> Self {
        packed.advance(WORD);
        let count = packed.get_u64_le() as usize;
        let mut lengths = packed.split_to(count * WORD);
        let mut rope = Self::default();
        for _ in 0..count {
            let len = lengths.get_u64_le() as usize;
            rope.push(packed.split_to(len.next_multiple_of(WORD)).split_to(len));
        }
        rope
    }
}

impl Buf for Rope {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&[], |piece| piece)
    }

    fn advance(&mut self, mut count: usize) {
        self.remaining -= count;
        while count > 0 && count >= self.pieces[0].len() {
            count -= self.pieces[0].len();
            self.pieces.pop_front();
        }
        if let Some(piece) = self.pieces.front_mut() {
            piece.advance(count);
        }
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        if let Some(shared) = self.pieces.front().filter(|piece| len <= piece.len()) {
            let shared = shared.slice(..len);
            self.advance(len);
            return shared;
        }
        let mut joined = BytesMut::with_capacity(len);
        joined.put(self.take(len));
        joined.freeze()
    }
}

/// Writes a [`Rope`]. It shares the long [`Bytes`] that are `put` into it, and copies the rest.
#[derive(Default)]
pub struct RopeWriter {
    done: Rope,
    tail: BytesMut,
}

impl RopeWriter {
    pub fn written(&self) -> usize {
        self.done.remaining + self.tail.len()
    }

    /// Like `put`, which would join the pieces.
    pub fn append(&mut self, rope: Rope) {
        for piece in rope.pieces {
            self.put(piece);
        }
    }

    pub fn finish(mut self) -> Rope {
        self.done.push(self.tail.freeze());
        self.done
    }
}

// SAFETY: all uninitialized memory that is handed out is `tail`'s, under `BytesMut`'s own rules.
unsafe impl BufMut for RopeWriter {
    fn remaining_mut(&self) -> usize {
        self.tail.remaining_mut()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the caller has written `count` bytes of `chunk_mut`, which is `tail`'s.
        unsafe { self.tail.advance_mut(count) }
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        self.tail.chunk_mut()
    }

    fn put_slice(&mut self, source: &[u8]) {
        self.tail.put_slice(source);
    }

    fn put<T: Buf>(&mut self, mut source: T) {
        if source.remaining() < SHORTEST_SHARED {
            return self.tail.put(source);
        }
        self.done.push(self.tail.split().freeze());
        self.done.push(source.copy_to_bytes(source.remaining()));
    }
}
