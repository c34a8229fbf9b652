//! Buffers that rowferry allocates, so that a reduction can work on them in place.

#![allow(unsafe_code)]

use std::fmt;
use std::io::{self, Write};
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use rowferry_shm::Segment;
use rowferry_tensor::Number;

/// One buffer of every rank on this host, all mapped into this process.
pub struct Region {
    /// Equal on all ranks, and never 0.
    pub(crate) id: u64,
    pub(crate) rank: usize,
    pub(crate) segments: Vec<Segment>,
}

impl Region {
    pub(crate) fn own(&self) -> &Segment {
        &self.segments[self.rank]
    }

    /// Comes before the peers are told that they may use `range` of this rank's buffer.
    pub(crate) fn grant_access(&self, range: Range<usize>) -> PeerAccess<'_> {
        PeerAccess { segment: self.own(), range }
    }
}

/// Memory that peers may write to. If the call fails, a late or frozen peer may do so at any later
/// time, so dropping this leaves them the shared pages, and gives the buffer a private copy.
pub(crate) struct PeerAccess<'a> {
    segment: &'a Segment,
    range: Range<usize>,
}

impl PeerAccess<'_> {
    /// All peers are known to be done with the memory.
    pub(crate) fn end(self) {
        std::mem::forget(self);
    }
}

impl Drop for PeerAccess<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.segment.unshare(self.range.clone()) {
            // To return would hand out memory that a peer may still write to.
            let why = format!(
                "cannot take {} bytes back from a failed allreduce: {error}",
                self.range.len()
            );
            let _ = writeln!(io::stderr(), "error: {why}");
            std::process::abort();
        }
    }
}

/// A zeroed slice that lives where allreduce is fastest: in shared memory, when the job has it.
pub struct Buffer<T>(Storage<T>);

enum Storage<T> {
    Private(Vec<T>),
    Shared { region: Arc<Region>, bytes: usize },
}

impl<T: Number> Buffer<T> {
    pub(crate) fn new(region: Option<Arc<Region>>, len: usize) -> Self {
        Self(match region {
            Some(region) => Storage::Shared { region, bytes: len * size_of::<T>() },
            None => Storage::Private(bytemuck::zeroed_vec(len)),
        })
    }
}

impl<T: Number> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match &self.0 {
            Storage::Private(values) => values,
            Storage::Shared { region, bytes } => {
                // SAFETY: peers touch this memory only during an allreduce, which borrows it
                // mutably, and whose `PeerAccess` shuts them out if it fails.
                bytemuck::cast_slice(unsafe { region.own().bytes(0..*bytes) })
            }
        }
    }
}

impl<T: Number> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.0 {
            Storage::Private(values) => values,
            Storage::Shared { region, bytes } => {
                // SAFETY: as in `deref`, and a region belongs to one buffer.
                bytemuck::cast_slice_mut(unsafe { region.own().bytes_mut(0..*bytes) })
            }
        }
    }
}

impl<T: Number> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} × {})", self.len(), T::DTYPE)
    }
}
