//! A message in several buffers, so that its big payloads are never copied to join them.

use std::collections::VecDeque;

use bytes::buf::UninitSlice;
use bytes::{Buf, BufMut, Bytes, BytesMut};

/// Copying a shorter piece costs less than keeping track of it.
const SHORTEST_SHARED: usize = 16 << 10;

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
