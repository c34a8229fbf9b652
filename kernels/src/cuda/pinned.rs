//! Host memory that GPUs copy to and from without the host's help.
//!
//! Freeing such memory waits for the whole device, so blocks are kept and used again.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use cudarc::driver::sys::CU_MEMHOSTALLOC_PORTABLE;

use super::device::{Event, Stream};
use super::error::Result;
use super::memory::{Allocation, Span};

const SMALLEST_BLOCK: usize = 4096;
/// With this much of one size still being copied, the host waits for the GPU to catch up.
const MOST_BUSY_BYTES: usize = 64 << 20;

struct Block {
    address: usize,
    /// The copies that may still be using it.
    copies: Vec<Event>,
}

/// By size, the block that was given back first in front.
static SPARE: Mutex<BTreeMap<usize, VecDeque<Block>>> = Mutex::new(BTreeMap::new());

fn spare<T>(size: usize, work: impl FnOnce(&mut VecDeque<Block>) -> T) -> T {
    work(SPARE.lock().unwrap_or_else(PoisonError::into_inner).entry(size).or_default())
}

fn block_size(bytes: usize) -> usize {
    bytes.max(SMALLEST_BLOCK).next_power_of_two()
}

/// Bytes in pinned memory. They are aligned for any element.
pub struct Pinned {
    block: Block,
    bytes: usize,
}

impl Pinned {
    /// Room for `bytes`, which hold leftovers.
    pub fn new(stream: Stream, bytes: usize) -> Result<Self> {
        let size = block_size(bytes);
        let used = spare(size, |blocks| {
            let is_over_limit = blocks.len() * size >= MOST_BUSY_BYTES;
            let is_idle =
                |block: &Block| block.copies.iter().all(|copy| copy.has_happened().unwrap_or(true));
            blocks.pop_front_if(|block| is_over_limit || is_idle(block))
        });
        if let Some(block) = used {
            let mut pinned = Self { block, bytes };
            return pinned.wait_for_copies().map(|()| pinned);
        }
        let mut address = std::ptr::null_mut();
        // SAFETY: it writes one value.
        stream.device.call(&format!("pin {size} bytes"), |d| unsafe {
            (d.cuMemHostAlloc)(&mut address, size, CU_MEMHOSTALLOC_PORTABLE)
        })?;
        // SAFETY: the block has this size, and is nobody else's.
        unsafe { address.write_bytes(0, size) };
        Ok(Self { block: Block { address: address as usize, copies: Vec::new() }, bytes })
    }

    fn wait_for_copies(&mut self) -> Result<()> {
        for copy in &self.block.copies {
            copy.wait()?;
        }
        self.block.copies.clear();
        Ok(())
    }

    pub fn copy_of<T: Pod>(stream: Stream, values: &[T]) -> Result<Self> {
        let mut pinned = Self::new(stream, size_of_val(values))?;
        pinned.copy_from_slice(bytemuck::cast_slice(values));
        Ok(pinned)
    }

    /// Waits for the work queued on `source`'s stream, and returns what it leaves there.
    pub fn receive(source: Span) -> Result<Self> {
        Self::start_receiving(source)?.wait()
    }

    /// Queues the copy for [`receive`](Self::receive), and does not wait for it.
    pub fn start_receiving(source: Span) -> Result<Arriving> {
        let mut pinned = Self::new(source.stream(), source.bytes())?;
        let target = pinned.as_mut_ptr().cast();
        let stream = source.stream();
        // SAFETY: both are this long, and the block is not touched until the copy has happened.
        source.queue("copy from the GPU", |d| unsafe {
            (d.cuMemcpyDtoHAsync_v2)(target, source.address(), source.bytes(), stream.raw())
        })?;
        pinned.block.copies.push(stream.record()?);
        Ok(Arriving(pinned))
    }

    /// Queues a copy to each of `targets`, which may be on different GPUs. All run at the same time.
    pub fn send(mut self, targets: &[Span]) -> Result<()> {
        for target in targets.iter().filter(|target| target.bytes() > 0) {
            assert_eq!(target.bytes(), self.bytes, "the target has another length");
            let source = self.as_ptr().cast();
            let stream = target.stream();
            // SAFETY: both are this long, and the block is not used again until the copy has happened.
            target.queue("copy to the GPU", |d| unsafe {
                (d.cuMemcpyHtoDAsync_v2)(target.address(), source, target.bytes(), stream.raw())
            })?;
            self.block.copies.push(stream.record()?);
        }
        Ok(())
    }
}

impl Span {
    /// Queues a copy of `values`, which the caller may change at once.
    pub fn upload<T: Pod>(self, values: &[T]) -> Result<()> {
        Pinned::copy_of(self.stream(), values)?.send(&[self])
    }
}

impl Allocation {
    pub fn of<T: Pod>(stream: Stream, values: &[T]) -> Result<Self> {
        let allocation = Self::new(stream, size_of_val(values))?;
        allocation.span().upload(values).map(|()| allocation)
    }
}

/// Bytes on their way from a GPU.
pub struct Arriving(Pinned);

impl Arriving {
    /// Waits for them, and for nothing that was queued after them.
    pub fn wait(mut self) -> Result<Pinned> {
        self.0.wait_for_copies().map(|()| self.0)
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block is initialized and at least this long, and no copy writes to it now.
        unsafe { std::slice::from_raw_parts(self.block.address as *const u8, self.bytes) }
    }
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and no copy reads it either: `send` takes it away.
        unsafe { std::slice::from_raw_parts_mut(self.block.address as *mut u8, self.bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let block =
            Block { address: self.block.address, copies: std::mem::take(&mut self.block.copies) };
        spare(block_size(self.bytes), |blocks| blocks.push_back(block));
    }
}
