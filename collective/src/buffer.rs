//! Buffers that rowferry allocates, so that a reduction can work on them in place.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rowferry_tensor::Number;

use crate::shm::Segment;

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
                // mutably.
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
