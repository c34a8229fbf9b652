//! A store that moves records between memory and the disk.
//!
//! No lock that a step needs is held during I/O. The pool's thread keeps some frames free by writing
//! cold rows ahead of need, and a caller that still finds none free does that work itself.

use std::collections::HashSet;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard, RwLock};
use rowferry_kernels::ABSENT;
use rowferry_timeline::{Track, span};

use super::disk::Disk;
use super::frames::{Frames, Miss};
use super::pool::SpillPool;
use crate::store::RowStore;

/// The rows that a thread claims and reads at a time.
const LOAD_ROWS: usize = 512;
/// The frames that are kept free: one part in so many, up to that many bytes.
const RESERVE_SHARE: usize = 8;
const RESERVE_BYTES: u64 = 32 << 20;

/// What a table that spills has done since it was declared or loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DiskUsage {
    /// Its hot rows and its index.
    pub memory_bytes: u64,
    pub file_bytes: u64,
    /// The stored rows that were looked up, and how many of them had to come from the disk.
    pub lookups: u64,
    pub misses: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// How long look-ups and steps have waited for the disk.
    pub wait_seconds: f64,
}

/// Rows that will be needed soon. Reading them takes no lock of the table.
pub struct LookAhead {
    pub(crate) store: Arc<SpillStore>,
    pub(crate) slots: Vec<u32>,
}

impl LookAhead {
    /// If the disk fails, whoever needs the rows will meet that error again.
    pub fn run(self) {
        let others = self.store.frames.lock().touch(&self.slots, 0);
        let _ = self.store.cache(&others);
    }
}

/// What `prepare` has promised to the next change.
#[derive(Default)]
struct Prepared {
    pinned: Vec<u32>,
    /// The frames that it may take without waiting for room.
    frames: usize,
}

pub(crate) struct SpillStore {
    this: Weak<Self>,
    pub pool: Arc<SpillPool>,
    stride: usize,
    disk: Disk,
    frames: Mutex<Frames>,
    prepared: Mutex<Prepared>,
    /// The slots that are being read, and a lock that those who read them share.
    claimed: Mutex<HashSet<u32>>,
    loading: RwLock<()>,
    /// Held while rows leave memory.
    evicting: Mutex<()>,
    awaits_evictor: AtomicBool,
    /// The frames that the pool allows.
    limit: AtomicUsize,
    slots: AtomicU64,
    /// The memory of the table's index and ages, and that of its counts.
    index_bytes: [AtomicU64; 2],
    /// Its size when the pool was last shared out for it.
    shared_at: AtomicU64,
    is_spoilt: AtomicBool,
    lookups: AtomicU64,
    misses: AtomicU64,
    wait_nanos: AtomicU64,
}

impl SpillStore {
    pub(crate) fn new(pool: Arc<SpillPool>, stride: usize) -> Arc<Self> {
        let disk = Disk::new(&pool.dir, stride, pool.cap());
        let store = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            pool,
            stride,
            frames: Mutex::new(Frames::new(stride, disk.per_segment)),
            disk,
            prepared: Mutex::default(),
            claimed: Mutex::default(),
            loading: RwLock::default(),
            evicting: Mutex::default(),
            awaits_evictor: false.into(),
            limit: 0.into(),
            slots: 0.into(),
            index_bytes: Default::default(),
            shared_at: 0.into(),
            is_spoilt: false.into(),
            lookups: 0.into(),
            misses: 0.into(),
            wait_nanos: 0.into(),
        });
        store.pool.add(&store);
        store
    }

    pub(super) fn bytes_of_all_rows(&self) -> u64 {
        self.slots.load(Relaxed) * Frames::frame_bytes(self.stride)
    }

    /// Each slot has a place, and a few bits that say which are taken or have changed.
    pub(super) fn overhead(&self) -> u64 {
        let indexes: u64 = self.index_bytes.iter().map(|bytes| bytes.load(Relaxed)).sum();
        indexes + self.slots.load(Relaxed) * 9 / 2
    }

    pub(crate) fn note_index_bytes(&self, of_counts: bool, bytes: u64) {
        self.index_bytes[usize::from(of_counts)].store(bytes, Relaxed);
        let size = self.overhead() + self.bytes_of_all_rows();
        if size.abs_diff(self.shared_at.load(Relaxed)) > self.pool.cap() / 256 {
            self.shared_at.store(size, Relaxed);
            self.pool.share_out();
        }
    }

    pub(super) fn set_limit(&self, bytes: u64) {
        self.limit.store((bytes / Frames::frame_bytes(self.stride)) as usize, Relaxed);
        self.wake_evictor();
    }

    pub(crate) fn usage(&self) -> DiskUsage {
        let frames = self.frames.lock();
        DiskUsage {
            memory_bytes: frames.len() as u64 * Frames::frame_bytes(self.stride) + self.overhead(),
            file_bytes: (frames.segments.len() * self.disk.segment_bytes) as u64,
            lookups: self.lookups.load(Relaxed),
            misses: self.misses.load(Relaxed),
            read_bytes: self.disk.read_bytes.load(Relaxed),
            written_bytes: self.disk.written_bytes.load(Relaxed),
            wait_seconds: self.wait_nanos.load(Relaxed) as f64 / 1e9,
        }
    }

    /// Brings rows that are about to be read into memory, as far as they fit.
    pub(crate) fn fetch(&self, slots: &[u32]) {
        self.lookups.fetch_add(slots.iter().filter(|&&it| it != ABSENT).count() as u64, Relaxed);
        let others = self.frames.lock().touch(slots, 1);
        if !others.is_empty() {
            self.waiting(|| {
                // After an error, `read` gets the rest from the disk, which works even if that is full.
                if self.cache(&others).unwrap_or(false) {
                    drop(self.loading.write());
                }
            });
        }
    }

    /// After this, changing `slots` and giving each `ABSENT` a record need no disk, and so cannot fail.
    pub(crate) fn prepare(&self, slots: &[u32]) -> io::Result<()> {
        self.end_change();
        let fresh = slots.iter().filter(|&&slot| slot == ABSENT).count();
        if fresh > 0 {
            self.pool.check_room()?;
        }
        let pinned = self.pin(slots, Some(fresh))?;
        *self.prepared.lock() = Prepared { pinned, frames: slots.len() };
        Ok(())
    }

    pub(crate) fn end_change(&self) {
        let prepared = std::mem::take(&mut *self.prepared.lock());
        self.frames.lock().unpin(&prepared.pinned);
        self.wake_evictor();
    }

    /// Nobody gets the rows of a step that was applied in part.
    pub(crate) fn spoil(&self) {
        self.is_spoilt.store(true, Relaxed);
    }

    pub(crate) fn discard(&self, slot: u32) {
        self.frames.lock().discard(slot);
    }

    fn check_is_whole(&self) -> io::Result<()> {
        if self.is_spoilt.load(Relaxed) {
            return Err(io::Error::other(
                "the disk failed in a step that moves every row, so load the last checkpoint",
            ));
        }
        Ok(())
    }

    fn waiting<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = work();
        self.wait_nanos.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        rowferry_timeline::since(start, Track::Shard, "wait for the disk");
        outcome
    }

    /// Those of `slots` that are only on the disk, in its order.
    fn misses_among(&self, slots: &[u32]) -> Vec<Miss> {
        let frames = self.frames.lock();
        let mut misses: Vec<Miss> = slots.iter().filter_map(|&slot| frames.miss(slot)).collect();
        drop(frames);
        misses.sort_unstable();
        misses.dedup();
        misses
    }

    fn load(&self, misses: &[Miss]) -> io::Result<Vec<f32>> {
        let _span = span(Track::Disk, "read rows");
        let positions: Vec<u32> = misses.iter().map(|miss| miss.position).collect();
        let mut records = Vec::with_capacity(misses.len() * self.stride);
        self.disk.read(&positions, |_, record| records.extend_from_slice(record))?;
        Ok(records)
    }

    /// Threads that want the same rows share the reading. Returns whether it left some to another.
    fn cache(&self, slots: &[u32]) -> io::Result<bool> {
        let fitting = slots.len().min(self.limit.load(Relaxed) / 2);
        let mut has_left_some = false;
        for slots in slots[..fitting].chunks(LOAD_ROWS) {
            let _loading = self.loading.read();
            let mut claimed = self.claimed.lock();
            let mut misses = self.misses_among(slots);
            let wanted = misses.len();
            misses.retain(|miss| claimed.insert(miss.slot));
            drop(claimed);
            has_left_some |= misses.len() < wanted;
            let outcome = if misses.is_empty() { Ok(()) } else { self.admit(&misses) };
            let mut claimed = self.claimed.lock();
            for miss in &misses {
                claimed.remove(&miss.slot);
            }
            outcome?;
        }
        Ok(has_left_some)
    }

    /// The table may change meanwhile, so a record is kept only if its position has not been reused.
    fn admit(&self, misses: &[Miss]) -> io::Result<()> {
        self.misses.fetch_add(misses.len() as u64, Relaxed);
        self.make_room(misses.len())?;
        let records = self.load(misses)?;
        let mut frames = self.frames.lock();
        for (miss, record) in misses.iter().zip(records.chunks(self.stride)) {
            if frames.miss(miss.slot) == Some(*miss) {
                frames.admit(miss.slot, Some((miss.position, record)))?;
            }
        }
        drop(frames);
        self.wake_evictor();
        Ok(())
    }

    /// Puts all of `slots` in frames and keeps them there, over the limit if it must. It first makes
    /// room for them and for `fresh` more, if that is given. Returns those that it pinned.
    fn pin(&self, slots: &[u32], fresh: Option<usize>) -> io::Result<Vec<u32>> {
        self.check_is_whole()?;
        let mut pinned = Vec::new();
        let others = self.frames.lock().pin(slots, &mut pinned);
        let outcome = self.bring_in(others, fresh, &mut pinned);
        if outcome.is_err() {
            self.frames.lock().unpin(&pinned);
        }
        outcome.map(|()| pinned)
    }

    fn bring_in(
        &self,
        mut slots: Vec<u32>,
        fresh: Option<usize>,
        pinned: &mut Vec<u32>,
    ) -> io::Result<()> {
        let wanted = fresh.map_or(0, |fresh| slots.len() + fresh);
        if wanted > 0 && self.lacks_room(wanted) {
            self.waiting(|| self.make_room(wanted))?;
        }
        // A look-ahead may bring a row in, and the evictor take it out again, in between.
        while !slots.is_empty() {
            let misses = self.misses_among(&slots);
            let records =
                if misses.is_empty() { Vec::new() } else { self.waiting(|| self.load(&misses))? };
            let mut frames = self.frames.lock();
            for (miss, record) in misses.iter().zip(records.chunks(self.stride)) {
                if frames.miss(miss.slot).is_some() {
                    frames.admit(miss.slot, Some((miss.position, record)))?;
                }
            }
            for slot in frames.pin(&slots, pinned) {
                if frames.miss(slot).is_none() {
                    frames.admit(slot, None)?;
                }
            }
            slots = frames.pin(&slots, pinned);
        }
        Ok(())
    }

    fn lacks_room(&self, wanted: usize) -> bool {
        let frames = self.frames.lock();
        frames.used() + wanted > self.limit.load(Relaxed) && frames.used() > frames.pinned
    }

    fn make_room(&self, wanted: usize) -> io::Result<()> {
        while self.lacks_room(wanted) {
            let turn = self.evicting.lock();
            if self.lacks_room(wanted) {
                self.evict()?;
                self.give_back_memory();
            }
            MutexGuard::unlock_fair(turn);
        }
        Ok(())
    }

    fn evict(&self) -> io::Result<()> {
        let batch = self.frames.lock().evict(self.disk.per_segment)?;
        if let Some(batch) = batch {
            let _span = span(Track::Disk, "write rows");
            let outcome = self.disk.write(&batch.positions, &batch.records, batch.has_others);
            self.frames.lock().end_batch(&batch, outcome.is_ok());
            outcome?;
        }
        Ok(())
    }

    /// For a limit that has fallen. The caller holds `evicting`.
    fn give_back_memory(&self) {
        let limit = self.limit.load(Relaxed);
        let mut frames = self.frames.lock();
        if frames.len() > limit.max(frames.used()) + limit / 128 {
            frames.shrink_to(limit);
        }
    }

    fn wake_evictor(&self) {
        let overflows = self.slots.load(Relaxed) > self.limit.load(Relaxed) as u64;
        if overflows && !self.awaits_evictor.swap(true, Relaxed) {
            self.pool.ask_evictor(self.this.clone());
        }
    }

    /// The evictor's work. Whoever needs the room will meet an error again.
    pub(super) fn keep_frames_free(&self) {
        self.awaits_evictor.store(false, Relaxed);
        let most = (RESERVE_BYTES / Frames::frame_bytes(self.stride)) as usize;
        let _ = self.make_room(most.min(self.limit.load(Relaxed) / RESERVE_SHARE));
        let _turn = self.evicting.lock();
        self.give_back_memory();
    }
}

/// How many of `slots` are in no frame.
fn lacking(slots: &[u32], frames: &[u32]) -> usize {
    slots.iter().zip(frames).filter(|&(&slot, &frame)| slot != ABSENT && frame == ABSENT).count()
}

impl RowStore for Arc<SpillStore> {
    fn grow_to(&mut self, slots: usize) -> io::Result<()> {
        self.frames.lock().grow_to(slots)?;
        self.slots.fetch_max(slots as u64, Relaxed);
        Ok(())
    }

    /// It keeps nothing that it reads from the disk, so a pass over all rows leaves the hot ones be.
    fn read(&self, slots: &[u32], visit: &mut dyn FnMut(&[f32], &[u32])) -> io::Result<()> {
        self.check_is_whole()?;
        let frames = self.frames.lock();
        let mut places = frames.find(slots);
        if lacking(slots, &places) == 0 {
            visit(&frames.values, &places);
            return Ok(());
        }
        let stride = self.stride;
        let mut records = vec![0.0; slots.len() * stride];
        let mut misses = Vec::new();
        for (at, (&slot, place)) in slots.iter().zip(&mut places).enumerate() {
            if *place != ABSENT {
                records[at * stride..][..stride].copy_from_slice(frames.record(*place));
            }
            misses.extend(frames.miss(slot).map(|miss| (miss.position, at)));
            *place = if slot == ABSENT { ABSENT } else { at as u32 };
        }
        drop(frames);
        misses.sort_unstable();
        let (positions, targets): (Vec<u32>, Vec<usize>) = misses.into_iter().unzip();
        self.disk.read(&positions, |at, record| {
            records[targets[at] * stride..][..stride].copy_from_slice(record);
        })?;
        visit(&records, &places);
        Ok(())
    }

    fn write(
        &mut self,
        slots: &[u32],
        visit: &mut dyn FnMut(&mut [f32], &[u32]),
    ) -> io::Result<()> {
        self.check_is_whole()?;
        let mut frames = self.frames.lock();
        let mut places = frames.find(slots);
        let lacking = lacking(slots, &places);
        if lacking > 0 {
            drop(frames);
            let mut prepared = self.prepared.lock();
            let rest = prepared.frames.checked_sub(lacking);
            prepared.frames = rest.unwrap_or(0);
            let pinned = self.pin(slots, rest.is_none().then_some(0))?;
            frames = self.frames.lock();
            places = frames.find(slots);
            match rest {
                // A step creates a row with one call, and updates it with another.
                Some(_) => prepared.pinned.extend(pinned),
                None => frames.unpin(&pinned),
            }
        }
        frames.note_changed(&places);
        visit(&mut frames.values, &places);
        drop(frames);
        if lacking > 0 {
            self.wake_evictor();
        }
        Ok(())
    }
}
