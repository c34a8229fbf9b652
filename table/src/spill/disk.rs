//! The scratch file: records of one length, in segments that are written whole.
//!
//! The file has no name, so its space is freed however the process ends.

use std::fs::{self, File};
use std::io;
use std::num::NonZero;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{
    Advice, AtFlags, FallocateFlags, OFlags, StatxFlags, fadvise, fallocate, fcntl_setfl, statx,
};

use super::aio::{self, BUFFER_BYTES, MOST_READS, Span};

const PAGE: usize = 4096;
const MOST_RESERVED: u64 = 256 << 20;
/// Records this close together are read as one, up to a span of that length.
const GAP_BYTES: u64 = 4096;
const SPAN_BYTES: usize = 128 << 10;

/// Makes the folder if it is missing, and tries out a file in it.
pub fn check_spill_dir(dir: &Path) -> Result<(), String> {
    let made = if dir.exists() { Ok(()) } else { fs::create_dir_all(dir) };
    let tried = made.and_then(|()| tempfile::tempfile_in(dir));
    tried.map(drop).map_err(|why| {
        format!("cannot spill rows to {}: {why}; name a folder on a local disk", dir.display())
    })
}

struct Opened {
    file: File,
    /// What the offset and the length of a read must be a multiple of.
    alignment: usize,
    is_direct: bool,
    reserved: AtomicU64,
}

impl Opened {
    fn new(dir: &Path) -> io::Result<Self> {
        let file = tempfile::tempfile_in(dir)?;
        let is_direct = fcntl_setfl(&file, OFlags::DIRECT).is_ok();
        let facts = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
        let alignment = facts.ok().and_then(|it| NonZero::new(it.stx_dio_offset_align as usize));
        Ok(Self {
            file,
            alignment: alignment.map_or(PAGE, NonZero::get),
            is_direct,
            reserved: 0.into(),
        })
    }

    /// A write that lengthens the file holds up all reads, so the file grows ahead of the writes.
    fn reserve(&self, end: u64) {
        let reserved = self.reserved.load(Relaxed);
        if end > reserved {
            let wanted = end + (end / 16).min(MOST_RESERVED);
            // Without room for that, the write may still fit.
            let _ = fallocate(&self.file, FallocateFlags::empty(), reserved, wanted - reserved);
            self.reserved.store(wanted, Relaxed);
        }
    }

    /// Without direct I/O, this keeps the page cache from becoming a second cache.
    fn leave_page_cache(&self) -> io::Result<()> {
        if !self.is_direct {
            self.file.sync_data()?;
            fadvise(&self.file, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    }
}

pub(super) struct Disk {
    dir: PathBuf,
    /// Made by the first write.
    opened: OnceLock<Opened>,
    record_bytes: usize,
    pub segment_bytes: usize,
    pub per_segment: usize,
    pub read_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
}

impl Disk {
    /// Its segments suit a cache of `cache_bytes`.
    pub(super) fn new(dir: &Path, stride: usize, cache_bytes: u64) -> Self {
        let record_bytes = stride * size_of::<f32>();
        let wanted = (cache_bytes / 32).clamp(4 * PAGE as u64, 512 << 10) as usize;
        let segment_bytes = wanted.max(record_bytes).next_multiple_of(PAGE);
        Self {
            dir: dir.to_owned(),
            opened: OnceLock::new(),
            record_bytes,
            segment_bytes,
            per_segment: segment_bytes / record_bytes,
            read_bytes: AtomicU64::new(0),
            written_bytes: AtomicU64::new(0),
        }
    }

    fn offset_of(&self, position: u32) -> u64 {
        let (segment, at) =
            (position as usize / self.per_segment, position as usize % self.per_segment);
        (segment * self.segment_bytes + at * self.record_bytes) as u64
    }

    fn failed(&self, verb: &str, why: &io::Error) -> io::Error {
        let what = format!("cannot {verb} the spill file in {}: {why}", self.dir.display());
        use io::ErrorKind::{FileTooLarge, OutOfMemory, QuotaExceeded, StorageFull};
        if matches!(why.kind(), StorageFull | QuotaExceeded | FileTooLarge) {
            let why = format!("{what}; free some space there, or spill to another folder");
            return io::Error::new(OutOfMemory, why);
        }
        io::Error::other(what)
    }

    /// Calls `take(i, record)` for each of the ascending `positions`.
    pub(super) fn read(
        &self,
        positions: &[u32],
        mut take: impl FnMut(usize, &[f32]),
    ) -> io::Result<()> {
        let Some(opened) = self.opened.get() else { return Ok(()) };
        let mut done = 0;
        while done < positions.len() {
            let (spans, starts) = self.plan(&positions[done..], opened.alignment as u64);
            let outcome = aio::read(&opened.file, &spans, |bytes| {
                for (at, &start) in starts.iter().enumerate() {
                    take(done + at, bytemuck::cast_slice(&bytes[start..][..self.record_bytes]));
                }
            });
            outcome.map_err(|why| self.failed("read", &why))?;
            self.read_bytes.fetch_add(spans.iter().map(|span| span.bytes as u64).sum(), Relaxed);
            done += starts.len();
        }
        opened.leave_page_cache().map_err(|why| self.failed("read", &why))
    }

    /// One batch of reads for the first of the `positions`, and where in its bytes each record starts.
    fn plan(&self, positions: &[u32], alignment: u64) -> (Vec<Span>, Vec<usize>) {
        let mut spans: Vec<Span> = Vec::new();
        let mut starts = Vec::new();
        // The bytes of all spans but the last.
        let mut before = 0;
        for &position in positions {
            let offset = self.offset_of(position);
            let end = (offset + self.record_bytes as u64).next_multiple_of(alignment);
            let near = spans.last().copied().filter(|last| {
                offset <= last.offset + last.bytes as u64 + GAP_BYTES && last.bytes < SPAN_BYTES
            });
            let first = near.map_or(offset - offset % alignment, |last| last.offset);
            let span = Span { offset: first, bytes: (end - first) as usize };
            if near.is_none() {
                before += spans.last().map_or(0, |last| last.bytes);
            }
            if before + span.bytes > BUFFER_BYTES || near.is_none() && spans.len() == MOST_READS {
                break;
            }
            spans.truncate(spans.len() - usize::from(near.is_some()));
            spans.push(span);
            starts.push(before + (offset - first) as usize);
        }
        (spans, starts)
    }

    /// Writes `records` to `positions` in one segment, whose other records stay if it `has_others`.
    /// One thread writes at a time.
    pub(super) fn write(
        &self,
        positions: &[u32],
        records: &[f32],
        has_others: bool,
    ) -> io::Result<()> {
        let write = |buffer: &mut [u8]| {
            let buffer = &mut buffer[..self.segment_bytes];
            let opened = match self.opened.get() {
                Some(opened) => opened,
                None => Opened::new(&self.dir).map(|it| self.opened.get_or_init(|| it))?,
            };
            let start = (positions[0] as usize / self.per_segment * self.segment_bytes) as u64;
            opened.reserve(start + buffer.len() as u64);
            if has_others {
                opened.file.read_exact_at(buffer, start)?;
                self.read_bytes.fetch_add(buffer.len() as u64, Relaxed);
            }
            let records = bytemuck::cast_slice::<f32, u8>(records).chunks(self.record_bytes);
            for (&position, record) in positions.iter().zip(records) {
                let at = (self.offset_of(position) - start) as usize;
                buffer[at..][..self.record_bytes].copy_from_slice(record);
            }
            opened.file.write_all_at(buffer, start)?;
            self.written_bytes.fetch_add(buffer.len() as u64, Relaxed);
            opened.leave_page_cache()
        };
        aio::with_buffer(write).map_err(|why| self.failed("write", &why))
    }
}
