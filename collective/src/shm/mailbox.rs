//! The ranks' mailboxes.
//!
//! After the barrier's counters, a mailbox has two slots, used in turn. A rank fills one while
//! slower ranks still read the other, so an exchange needs one barrier and not two.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use rowferry_shm::{Segment, SegmentAddress, SegmentFile};

use super::barrier::{Barrier, CACHE_LINE_PAIR, COUNTER_BYTES};
use crate::{CollectiveError, Result, Signature, WaitPolicy, clip};

/// The bytes of data that fit in a slot. Both slots and the data passing by stay in the L2 cache.
pub(super) const SLOT_DATA: usize = 256 << 10;

/// A signature, and then the data.
const SLOT: usize = CACHE_LINE_PAIR + SLOT_DATA;
const MAILBOX: usize = COUNTER_BYTES + 2 * SLOT;
const _: () = assert!(size_of::<Signature>() <= CACHE_LINE_PAIR);

/// This rank's mailbox, before the ranks have learnt each other's addresses.
pub struct Mailbox(SegmentFile);

impl Mailbox {
    /// Allocates the mailbox, and checks that this system lets it be mapped by its address.
    pub fn create() -> Result<Self> {
        let file = SegmentFile::create(MAILBOX).map_err(CollectiveError::no_shared_memory)?;
        Self::try_to_open(file.address())?;
        Ok(Self(file))
    }

    /// Checks that this process may map another's mailbox.
    pub fn try_to_open(address: SegmentAddress) -> Result<()> {
        Segment::open(address).map(drop).map_err(CollectiveError::transport)
    }

    /// What the other ranks need to map it.
    pub fn address(&self) -> SegmentAddress {
        self.0.address()
    }
}

pub(super) fn open_all(addresses: impl Iterator<Item = SegmentAddress>) -> Result<Vec<Segment>> {
    addresses.map(|address| Segment::open(address).map_err(CollectiveError::transport)).collect()
}

/// Every rank's mailbox, as one rank sees them.
pub(super) struct Mailboxes {
    pub(super) rank: usize,
    segments: Arc<[Segment]>,
    _own: Mailbox,
    barrier: Barrier,
    slot: usize,
}

impl Mailboxes {
    pub(super) fn open(
        own: Mailbox,
        rank: usize,
        addresses: &[SegmentAddress],
        wait_policy: WaitPolicy,
    ) -> Result<Self> {
        let segments: Arc<[Segment]> = open_all(addresses.iter().copied())?.into();
        let barrier = Barrier::new(rank, segments.clone(), wait_policy);
        Ok(Self { rank, segments, _own: own, barrier, slot: 0 })
    }

    pub(super) fn size(&self) -> usize {
        self.segments.len()
    }

    /// Returns once every rank has entered this barrier; their earlier writes are then visible.
    pub(super) fn barrier(&mut self, call: &Signature) -> Result<()> {
        self.barrier.pass(call)
    }

    fn slot_start(&self) -> usize {
        COUNTER_BYTES + self.slot * SLOT
    }

    fn data_range(&self, range: Range<usize>) -> Range<usize> {
        assert!(range.end <= SLOT_DATA);
        let start = self.slot_start() + CACHE_LINE_PAIR;
        start + range.start..start + range.end
    }

    /// Lets `fill` write this rank's next slot, then waits until all ranks have filled theirs.
    pub(super) fn post(&mut self, call: &Signature, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        self.slot ^= 1;
        let start = self.slot_start();
        // SAFETY: others last used this slot before the previous post's barrier, which all have
        // entered, and they use it next after the barrier below.
        let slot = unsafe { self.segments[self.rank].bytes_mut(start..start + SLOT) };
        let (signature, data) = slot.split_at_mut(CACHE_LINE_PAIR);
        signature[..size_of::<Signature>()].copy_from_slice(bytemuck::bytes_of(call));
        fill(data);
        self.barrier(call)
    }

    /// Posts `own[range]` as far as it exists, then shows `take` the same part of each rank.
    pub(super) fn exchange(
        &mut self,
        call: &Signature,
        own: &[u8],
        range: Range<usize>,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let own = &own[clip(&range, own.len())];
        self.post(call, |slot| slot[..own.len()].copy_from_slice(own))?;
        for rank in 0..self.size() {
            // SAFETY: only a reduction writes to posted slots.
            take(rank, unsafe { self.posted(rank, 0..range.len()) });
        }
        Ok(())
    }

    /// Like [`post`](Self::post), and then returns all ranks' slots.
    pub(super) fn post_and_view(
        &mut self,
        call: &Signature,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Vec<&[u8]>> {
        self.post(call, fill)?;
        // A rank that is in another call may be about to reduce into these slots.
        Signature::compare(&self.signatures())?;
        // SAFETY: only a reduction writes to posted slots, and the borrow ends before the next post.
        Ok((0..self.size()).map(|rank| unsafe { self.posted(rank, 0..SLOT_DATA) }).collect())
    }

    /// What every rank passed to the last `post`.
    pub(super) fn signatures(&self) -> Vec<Signature> {
        let range = self.slot_start()..self.slot_start() + size_of::<Signature>();
        // SAFETY: an owner writes here again only two posts later, which needs this rank first.
        let read =
            |mailbox: &Segment| *bytemuck::from_bytes(unsafe { mailbox.bytes(range.clone()) });
        self.segments.iter().map(read).collect()
    }

    /// A part of what `rank` last posted.
    ///
    /// # Safety
    /// No rank may hold that part through [`Self::posted_mut`] between the same two barriers.
    pub(super) unsafe fn posted(&self, rank: usize, range: Range<usize>) -> &[u8] {
        // SAFETY: as in `signatures`; the caller rules out the other writers.
        unsafe { self.segments[rank].bytes(self.data_range(range)) }
    }

    /// # Safety
    /// No other access to that part, by any rank, may fall between the same two barriers.
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn posted_mut(&self, rank: usize, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as in `signatures`; the caller rules out the other accesses.
        unsafe { self.segments[rank].bytes_mut(self.data_range(range)) }
    }
}
