//! Memory that several processes map.
//!
//! A segment is an anonymous file (`memfd`) that peers open through `/proc`. It never has a name,
//! so no crash can leave it behind, and the size of `/dev/shm` does not limit it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU32;

use libc::{MAP_FAILED, MREMAP_FIXED, MREMAP_MAYMOVE};
use memmap2::{MmapMut, MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

/// Where a peer on the same host finds a segment: the owner's process id and file descriptor in
/// one word, then the inode. A failed owner may have reused the descriptor for another file.
pub type SegmentAddress = [u64; 2];

/// The owner's handle on a segment. Peers can map the segment for as long as this lives.
pub struct SegmentFile(File);

impl SegmentFile {
    /// Takes all pages now, so that a lack of memory shows here and not in the middle of a step.
    pub fn create(bytes: usize) -> io::Result<Self> {
        let create = || {
            let file = memfd_create("rowferry", MemfdFlags::CLOEXEC)?;
            fallocate(&file, FallocateFlags::empty(), 0, bytes.max(1) as u64)?;
            Ok(Self(file.into()))
        };
        create().map_err(|error| {
            context(error, format!("cannot allocate {bytes} bytes of shared memory"))
        })
    }

    pub fn address(&self) -> SegmentAddress {
        address_of(&self.0)
    }
}

pub(crate) fn address_of(file: &File) -> SegmentAddress {
    let inode = file.metadata().map_or(0, |metadata| metadata.ino());
    [u64::from(std::process::id()) << 32 | file.as_raw_fd() as u64, inode]
}

/// Opens a file that another process has open.
pub(crate) fn open_file([process_and_descriptor, inode]: SegmentAddress) -> io::Result<File> {
    let process = process_and_descriptor >> 32;
    let path = format!("/proc/{process}/fd/{}", process_and_descriptor as u32);
    let open = || {
        let file = File::options().read(true).write(true).open(&path)?;
        if file.metadata()?.ino() != inode {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(file)
    };
    open().map_err(|error| {
        context(error, format!("cannot map the shared memory of process {process} at {path}"))
    })
}

/// One mapping of a segment.
pub struct Segment(MmapRaw);

impl Segment {
    pub fn open(address: SegmentAddress) -> io::Result<Self> {
        let map = MmapOptions::new().populate().map_raw(&open_file(address)?);
        map.map(Self).map_err(|error| context(error, "cannot map shared memory".to_owned()))
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.0.as_ptr().addr();
        start..start + self.0.len()
    }

    /// Gives the pages of `range` to this process alone, at the same address and with the values
    /// that they hold. What peers write to the segment from now on does not show here.
    pub fn unshare(&self, range: Range<usize>) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        // SAFETY: this only reads a setting.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = range.start / page * page;
        let len = range.end.next_multiple_of(page) - start;
        let shared = self.pointer(&(start..range.end)).cast::<u64>();
        let mut private = MmapMut::map_anon(len)?;
        for (at, word) in bytemuck::cast_slice_mut::<u8, u64>(&mut private).iter_mut().enumerate() {
            // SAFETY: a mapping covers whole pages. A peer may be writing, but any bits will do.
            *word = unsafe { shared.add(at).read_volatile() };
        }
        let flags = MREMAP_MAYMOVE | MREMAP_FIXED;
        // SAFETY: the pages are replaced in one step, so references to them stay valid.
        if unsafe { libc::mremap(private.as_mut_ptr().cast(), len, len, flags, shared) }
            == MAP_FAILED
        {
            return Err(io::Error::last_os_error());
        }
        // Its pages are now a part of this mapping.
        std::mem::forget(private);
        Ok(())
    }

    /// The address of the first byte of `range`, which must lie inside the segment.
    fn pointer(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.0.len());
        self.0.as_mut_ptr().wrapping_add(range.start)
    }

    /// The word at `offset`, which must be a multiple of its size.
    pub fn counter(&self, offset: usize) -> &AtomicU32 {
        let pointer = self.pointer(&(offset..offset + size_of::<u32>())).cast::<u32>();
        assert!(pointer.is_aligned());
        // SAFETY: the word lives as long as the mapping, and whoever takes it as plain bytes must
        // rule out this use.
        unsafe { AtomicU32::from_ptr(pointer) }
    }

    /// # Safety
    /// No process may write to `range` while the slice lives.
    pub unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: `pointer` checked the bounds, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.pointer(&range), range.len()) }
    }

    /// # Safety
    /// Nothing else, in any process, may read or write `range` while the slice lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn bytes_mut(&self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: `pointer` checked the bounds, and the caller rules out other access.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(&range), range.len()) }
    }
}

fn context(error: io::Error, what: String) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}"))
}
