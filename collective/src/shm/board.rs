//! The ranks' mailboxes.
//!
//! After the barrier's counters, a mailbox has two trays, used in turn. A rank fills one while
//! slower ranks still read the other, so an exchange needs one barrier and not two.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::barrier::{Barrier, COUNTER_BYTES, LINE_PAIR};
use super::segment::{Segment, SegmentAddress, SegmentFile};
use crate::{Result, Signature, WaitPolicy};

/// The bytes of data that fit in a tray. Both trays and the data passing by stay in the L2 cache.
pub(super) const TRAY_DATA: usize = 256 << 10;

/// A signature, and then the data.
const TRAY: usize = LINE_PAIR + TRAY_DATA;
const MAILBOX: usize = COUNTER_BYTES + 2 * TRAY;
const _: () = assert!(size_of::<Signature>() <= LINE_PAIR);

/// This rank's mailbox, before the ranks have learnt each other's addresses.
pub struct Mailbox(SegmentFile);

impl Mailbox {
    /// Allocates the mailbox, and checks that this system lets it be mapped by its address.
    pub fn create() -> Result<Self> {
        let file = SegmentFile::create(MAILBOX)?;
        Segment::open(file.address()).map(|_| Self(file))
    }

    /// Checks that this process may map another's mailbox.
    pub fn try_to_open(address: SegmentAddress) -> Result<()> {
        Segment::open(address).map(drop)
    }

    /// What the other ranks need to map it.
    pub fn address(&self) -> SegmentAddress {
        self.0.address()
    }
}

pub(super) struct Board {
    pub(super) rank: usize,
    mailboxes: Arc<[Segment]>,
    _own: Mailbox,
    barrier: Barrier,
    tray: usize,
}

impl Board {
    pub(super) fn open(
        own: Mailbox,
        rank: usize,
        addresses: &[SegmentAddress],
        wait_policy: WaitPolicy,
    ) -> Result<Self> {
        let mailboxes = addresses.iter().copied().map(Segment::open);
        let mailboxes: Arc<[Segment]> = mailboxes.collect::<Result<_>>()?;
        let barrier = Barrier::new(rank, mailboxes.clone(), wait_policy);
        Ok(Self { rank, mailboxes, _own: own, barrier, tray: 0 })
    }

    pub(super) fn size(&self) -> usize {
        self.mailboxes.len()
    }

    /// Returns once every rank has entered this barrier; their earlier writes are then visible.
    pub(super) fn barrier(&mut self, call: &Signature) -> Result<()> {
        self.barrier.pass(call)
    }

    fn tray_start(&self) -> usize {
        COUNTER_BYTES + self.tray * TRAY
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

    /// Posts `own`, then shows `take` the first `len` bytes of what each rank has posted.
    pub(super) fn swap(
        &mut self,
        call: &Signature,
        own: &[u8],
        len: usize,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        self.post(call, |tray| tray[..own.len()].copy_from_slice(own))?;
        for rank in 0..self.size() {
            // SAFETY: only a reduction writes to posted trays.
            take(rank, unsafe { self.posted(rank, 0..len) });
        }
        Ok(())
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
