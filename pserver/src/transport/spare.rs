//! Keeps the memory of large messages for the next ones. malloc would hand it back to the kernel,
//! and each step would then pay a fault for every page.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

const LEAST_BYTES: usize = 8 << 20;
const MOST_BUFFERS: usize = 4;

#[derive(Clone, Default)]
pub(super) struct SpareBuffers(Arc<Mutex<Vec<Vec<u8>>>>);

struct Lent {
    buffer: Vec<u8>,
    home: SpareBuffers,
}

impl SpareBuffers {
    /// An empty buffer with room for `len` bytes.
    pub(super) fn take(&self, len: usize) -> Vec<u8> {
        if len < LEAST_BYTES {
            return Vec::with_capacity(len);
        }
        let mut spare = self.0.lock();
        match spare.iter().position(|buffer| (len..2 * len).contains(&buffer.capacity())) {
            Some(at) => spare.remove(at),
            // The next step's message is about as long, and seldom just as long.
            None => Vec::with_capacity(len + len / 8),
        }
    }

    /// The buffer comes back once the last part of its bytes is dropped.
    pub(super) fn lend(&self, buffer: Vec<u8>) -> Bytes {
        if buffer.len() < LEAST_BYTES {
            return buffer.into();
        }
        Bytes::from_owner(Lent { buffer, home: self.clone() })
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.buffer.clear();
        let mut spare = self.home.0.lock();
        if spare.len() == MOST_BUFFERS {
            spare.remove(0);
        }
        spare.push(std::mem::take(&mut self.buffer));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_only_once_nobody_reads_it() {
        let spare = SpareBuffers::default();
        let mut buffer = spare.take(LEAST_BYTES);
        buffer.resize(LEAST_BYTES, 7);
        let address = buffer.as_ptr();
        let part = spare.lend(buffer).slice(..1);
        let other = spare.take(LEAST_BYTES);
        assert!(other.as_ptr() != address && part == [7][..]);
        drop(part);
        let again = spare.take(LEAST_BYTES + 1);
        assert!(again.as_ptr() == address && again.is_empty());
    }
}
