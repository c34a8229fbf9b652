//! The ranks' mailboxes and the barrier that orders all access to them.
//!
//! A mailbox has two trays, used in turn. A rank fills one while slower ranks still read the
//! other, so an exchange needs one barrier and not two.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags, Timespec};
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::segment::{Segment, SegmentAddress, SegmentFile};
use crate::patience::Posture;
use crate::{Patience, Result, Signature};

/// The bytes of data that fit in a tray. Both trays and the data passing by stay in the L2 cache.
pub(super) const TRAY_DATA: usize = 256 << 10;

/// Counters and signatures get a pair of cache lines each, since CPUs fetch lines in pairs.
const LINE_PAIR: usize = 128;
const TRAY: usize = LINE_PAIR + TRAY_DATA;
const MAILBOX: usize = 2 * LINE_PAIR + 2 * TRAY;
const _: () = assert!(size_of::<Signature>() <= LINE_PAIR);

const SPINS_PER_CLOCK_READ: usize = 32;
const BETWEEN_MOVES: Duration = Duration::from_millis(1);

/// This rank's mailbox, before the ranks have learnt each other's addresses.
pub struct Mailbox(SegmentFile);

impl Mailbox {
    /// Allocates the mailbox, and checks that this system lets it be mapped by its address.
    pub fn create() -> Result<Self> {
        let file = SegmentFile::create(MAILBOX)?;
        Segment::open(file.address()).map(|_| Self(file))
    }

    /// What the other ranks need to map it.
    pub fn address(&self) -> SegmentAddress {
        self.0.address()
    }
}

pub(super) struct Board {
    pub(super) rank: usize,
    mailboxes: Vec<Segment>,
    _own: Mailbox,
    /// The number of barriers that this rank has entered, wrapping.
    phase: u32,
    tray: usize,
    last_move: Cell<Option<Instant>>,
    patience: Patience,
}

impl Board {
    pub(super) fn open(
        own: Mailbox,
        rank: usize,
        addresses: &[SegmentAddress],
        patience: Patience,
    ) -> Result<Self> {
        let mailboxes = addresses.iter().copied().map(Segment::open).collect::<Result<_>>()?;
        Ok(Self {
            rank,
            mailboxes,
            _own: own,
            phase: 0,
            tray: 0,
            last_move: Cell::new(None),
            patience,
        })
    }

    pub(super) fn size(&self) -> usize {
        self.mailboxes.len()
    }

    fn counter(&self, rank: usize, offset: usize) -> &AtomicU32 {
        let pointer = self.mailboxes[rank].pointer(&(offset..offset + size_of::<u32>()));
        // SAFETY: the word is aligned, lives as long as the mapping, and is only used atomically.
        unsafe { AtomicU32::from_ptr(pointer.cast()) }
    }

    fn phase_of(&self, rank: usize) -> &AtomicU32 {
        self.counter(rank, 0)
    }

    /// Where the rank ran when it last entered a barrier.
    fn cpu_of(&self, rank: usize) -> &AtomicU32 {
        self.counter(rank, size_of::<u32>())
    }

    fn sleepers_on(&self, rank: usize) -> &AtomicU32 {
        self.counter(rank, LINE_PAIR)
    }

    fn has_arrived(&self, rank: usize) -> bool {
        self.phase_of(rank).load(SeqCst) != self.phase.wrapping_sub(1)
    }

    /// Returns once every rank has entered this barrier; their earlier writes are then visible.
    pub(super) fn barrier(&mut self, call: &Signature) -> Result<()> {
        self.phase = self.phase.wrapping_add(1);
        self.cpu_of(self.rank).store(sched_getcpu() as u32, Relaxed);
        self.phase_of(self.rank).store(self.phase, SeqCst);
        if self.sleepers_on(self.rank).load(SeqCst) > 0 {
            // Sleepers also wake by themselves, so a failure here costs time only.
            let _ = futex::wake(self.phase_of(self.rank), Flags::empty(), i32::MAX as u32);
        }
        let mut awaited = (0..self.size()).filter(|&rank| !self.has_arrived(rank)).peekable();
        if awaited.peek().is_none() {
            return Ok(());
        }
        let deadline = self.patience.deadline(call);
        for rank in awaited {
            while !self.has_arrived(rank) {
                match deadline.posture() {
                    Posture::Spin => self.spin_on(rank),
                    Posture::Yield if self.is_crowding(rank) => self.step_aside(),
                    Posture::Yield => std::thread::yield_now(),
                    Posture::Sleep if self.sleep_on(rank) => {}
                    Posture::Sleep => deadline
                        .check(|| (0..self.size()).filter(|&r| !self.has_arrived(r)).collect())?,
                }
            }
        }
        Ok(())
    }

    /// Whether this rank should leave its core to `rank`. Ranks that wake each other end up on one
    /// core, and the kernel can take a tenth of a second to part them.
    fn is_crowding(&self, rank: usize) -> bool {
        self.patience.may_spin
            && rank < self.rank
            && self.cpu_of(rank).load(Relaxed) == sched_getcpu() as u32
            && self.last_move.get().is_none_or(|moved| moved.elapsed() > BETWEEN_MOVES)
    }

    /// Moves this thread to another of its cores, and leaves its affinity as it was.
    fn step_aside(&self) {
        self.last_move.set(Some(Instant::now()));
        let Ok(allowed) = sched_getaffinity(None) else { return };
        let mut others = allowed;
        others.unset(sched_getcpu());
        if sched_setaffinity(None, &others).is_ok() {
            let _ = sched_setaffinity(None, &allowed);
        }
    }

    fn spin_on(&self, rank: usize) {
        for _ in (0..SPINS_PER_CLOCK_READ).take_while(|_| !self.has_arrived(rank)) {
            std::hint::spin_loop();
        }
    }

    /// Sleeps for a moment, or until `rank` arrives; returns whether it has.
    fn sleep_on(&self, rank: usize) -> bool {
        let nap = Timespec { tv_sec: 0, tv_nsec: Patience::POLL.subsec_nanos().into() };
        self.sleepers_on(rank).fetch_add(1, SeqCst);
        // Timeouts, signals and a changed word all mean the same: look again.
        let _ = futex::wait(
            self.phase_of(rank),
            Flags::empty(),
            self.phase.wrapping_sub(1),
            Some(&nap),
        );
        self.sleepers_on(rank).fetch_sub(1, SeqCst);
        self.has_arrived(rank)
    }

    fn tray_start(&self) -> usize {
        2 * LINE_PAIR + self.tray * TRAY
    }

    fn data_range(&self, range: Range<usize>) -> Range<usize> {
        assert!(range.end <= TRAY_DATA);
        let start = self.tray_start() + LINE_PAIR;
        start + range.start..start + range.end
    }

    /// Lets `fill` write this rank's next tray, then waits until all ranks have filled theirs.
    pub(super) fn post(&mut self, call: &Signature, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        self.tray ^= 1;
        let start = self.tray_start();
        // SAFETY: others last used this tray before the previous post's barrier, which all have
        // entered, and they use it next after the barrier below.
        let tray = unsafe { self.mailboxes[self.rank].bytes_mut(start..start + TRAY) };
        let (signature, data) = tray.split_at_mut(LINE_PAIR);
        signature[..size_of::<Signature>()].copy_from_slice(bytemuck::bytes_of(call));
        fill(data);
        self.barrier(call)
    }

    /// What every rank passed to the last `post`.
    pub(super) fn signatures(&self) -> Vec<Signature> {
        let range = self.tray_start()..self.tray_start() + size_of::<Signature>();
        // SAFETY: an owner writes here again only two posts later, which needs this rank first.
        let read =
            |mailbox: &Segment| *bytemuck::from_bytes(unsafe { mailbox.bytes(range.clone()) });
        self.mailboxes.iter().map(read).collect()
    }

    /// A part of what `rank` last posted.
    ///
    /// # Safety
    /// No rank may hold that part through [`Self::posted_mut`] between the same two barriers.
    pub(super) unsafe fn posted(&self, rank: usize, range: Range<usize>) -> &[u8] {
        // SAFETY: as in `signatures`; the caller rules out the other writers.
        unsafe { self.mailboxes[rank].bytes(self.data_range(range)) }
    }

    /// # Safety
    /// No other access to that part, by any rank, may fall between the same two barriers.
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn posted_mut(&self, rank: usize, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as in `signatures`; the caller rules out the other accesses.
        unsafe { self.mailboxes[rank].bytes_mut(self.data_range(range)) }
    }
}
