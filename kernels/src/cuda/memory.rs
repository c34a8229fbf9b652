//! Memory on a GPU. It is allocated, used and freed in the order of a stream.

use std::ops::Range;

use super::device::Stream;
use super::driver::Driver;
use super::error::Result;

/// Some bytes on a GPU, with the stream on which they are used. Whoever made it keeps them alive
/// until that stream has passed all work that was queued on them.
#[derive(Clone, Copy)]
pub struct Span {
    stream: Stream,
    address: u64,
    bytes: usize,
}

impl Span {
    /// # Safety
    /// The bytes must be memory of the stream's GPU.
    pub unsafe fn new(stream: Stream, address: u64, bytes: usize) -> Self {
        Self { stream, address, bytes }
    }

    pub fn stream(self) -> Stream {
        self.stream
    }

    pub fn address(self) -> u64 {
        self.address
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// The same bytes, for a stream of the same GPU that has been ordered after this one.
    pub fn on(self, stream: Stream) -> Self {
        Self { stream, ..self }
    }

    /// `range` counts bytes.
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.bytes, "{range:?} is out of bounds");
        Self { address: self.address + range.start as u64, bytes: range.len(), ..self }
    }

    pub(super) fn queue(self, what: &str, call: impl FnOnce(&Driver) -> u32) -> Result<()> {
        if self.bytes == 0 { Ok(()) } else { self.stream.device.call(what, call) }
    }

    /// Queues zeros.
    pub fn zero(self) -> Result<()> {
        // SAFETY: the span is this GPU's memory.
        self.queue("zero memory", |d| unsafe {
            (d.cuMemsetD8Async)(self.address, 0, self.bytes, self.stream.raw())
        })
    }

    /// Queues a copy from as many bytes on the same GPU.
    pub fn copy_from(self, source: Self) -> Result<()> {
        assert_eq!(self.bytes, source.bytes, "the spans differ in length");
        // SAFETY: both spans are this GPU's memory, and equally long.
        self.queue("copy memory", |d| unsafe {
            (d.cuMemcpyDtoDAsync_v2)(self.address, source.address, self.bytes, self.stream.raw())
        })
    }
}

/// Memory that is freed once its stream has passed the point at which this is dropped.
pub struct Allocation(Span);

impl Allocation {
    /// Memory with no values yet.
    pub fn new(stream: Stream, bytes: usize) -> Result<Self> {
        let mut address = 0;
        let empty = Span { stream, address: 0, bytes };
        // SAFETY: it writes one value.
        empty.queue(&format!("allocate {bytes} bytes"), |d| unsafe {
            (d.cuMemAllocFromPoolAsync)(&mut address, bytes, stream.device.pool as _, stream.raw())
        })?;
        Ok(Self(Span { address, ..empty }))
    }

    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let span = self.0;
        // SAFETY: the address came from the pool, and is freed once.
        let _ = span.queue("free memory", |d| unsafe {
            (d.cuMemFreeAsync)(span.address, span.stream.raw())
        });
    }
}
