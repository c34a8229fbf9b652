//! A stream of bytes from each process to each other.
//!
//! A process's inbox has a ring for every sender, and a pipe as its doorbell. That is rung only
//! while the process sleeps, so busy processes make no system call.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use bytes::Buf;

use crate::segment::{Segment, SegmentAddress, SegmentFile, address_of, open_file};

/// What different processes write lies this far apart, since CPUs fetch cache lines in pairs.
const CACHE_LINE_PAIR: usize = 128;
/// For all rings of an inbox together.
const INBOX_BYTES: usize = 4 << 20;
const SMALLEST_RING: usize = 16 << 10;
const LARGEST_RING: usize = 1 << 20;

/// A power of two, so that positions may wrap.
fn ring_capacity(processes: usize) -> usize {
    1 << (INBOX_BYTES / processes).clamp(SMALLEST_RING, LARGEST_RING).ilog2()
}

/// An inbox starts with its owner's flag, and each ring with the counters of its two ends.
fn ring_start(ring: usize, capacity: usize) -> usize {
    CACHE_LINE_PAIR + ring * (2 * CACHE_LINE_PAIR + capacity)
}

/// That of the memory, and that of the doorbell.
pub type InboxAddress = [SegmentAddress; 2];

/// This process's inbox, before the processes have learnt each other's addresses.
pub struct Inbox {
    memory: SegmentFile,
    doorbell: File,
}

impl Inbox {
    /// For so many `processes`, this one included.
    pub fn create(processes: usize) -> io::Result<Self> {
        let memory = SegmentFile::create(ring_start(processes - 1, ring_capacity(processes)))?;
        // Each process opens the pipe again for both directions, so a write never raises SIGPIPE.
        let doorbell = OwnedFd::from(io::pipe()?.0).into();
        Ok(Self { memory, doorbell })
    }

    pub fn address(&self) -> InboxAddress {
        [self.memory.address(), address_of(&self.doorbell)]
    }
}

/// One process's ends of all its streams.
pub struct Rings {
    own: usize,
    inboxes: Vec<Segment>,
    doorbells: Vec<File>,
    capacity: usize,
    _inbox: Inbox,
}

struct Ring<'a> {
    inbox: &'a Segment,
    /// The bytes so far, wrapping.
    written: &'a AtomicU32,
    read: &'a AtomicU32,
    /// Set by a sender that wants to be woken when there is room.
    is_full: &'a AtomicU32,
    data: usize,
}

impl Rings {
    /// Opens every process's inbox. This one's is `addresses[own]`.
    pub fn open(inbox: Inbox, own: usize, addresses: &[InboxAddress]) -> io::Result<Self> {
        let mut inboxes = Vec::new();
        let mut doorbells = Vec::new();
        for &[memory, doorbell] in addresses {
            inboxes.push(Segment::open(memory)?);
            let doorbell = open_file(doorbell)?;
            rustix::io::ioctl_fionbio(&doorbell, true)?;
            doorbells.push(doorbell);
        }
        let capacity = ring_capacity(addresses.len());
        Ok(Self { own, inboxes, doorbells, capacity, _inbox: inbox })
    }

    /// The pipe that becomes readable when this process should look at its rings again.
    pub fn doorbell(&self) -> io::Result<File> {
        self.doorbells[self.own].try_clone()
    }

    /// Asks for the doorbell. Look at the rings once more between this and waiting for it.
    pub fn announce_sleep(&self) {
        self.is_asleep(self.own).store(1, SeqCst);
    }

    fn is_asleep(&self, process: usize) -> &AtomicU32 {
        self.inboxes[process].counter(0)
    }

    fn wake(&self, process: usize) {
        if self.is_asleep(process).swap(0, SeqCst) == 1 {
            // A pipe that is full has been rung already.
            let _ = (&self.doorbells[process]).write(&[0]);
        }
    }

    fn ring(&self, sender: usize, receiver: usize) -> Ring<'_> {
        assert_ne!(sender, receiver);
        let inbox = &self.inboxes[receiver];
        let start = ring_start(sender - usize::from(sender > receiver), self.capacity);
        Ring {
            inbox,
            written: inbox.counter(start),
            is_full: inbox.counter(start + size_of::<u32>()),
            read: inbox.counter(start + CACHE_LINE_PAIR),
            data: start + 2 * CACHE_LINE_PAIR,
        }
    }

    /// Moves as much of `data` as fits to `receiver`, and returns whether any did.
    pub fn write(&mut self, receiver: usize, data: &mut impl Buf) -> bool {
        let ring = self.ring(self.own, receiver);
        let written = ring.written.load(SeqCst);
        let room = || self.capacity - written.wrapping_sub(ring.read.load(SeqCst)) as usize;
        if room() < data.remaining() {
            ring.is_full.store(1, SeqCst);
        }
        let at = written as usize % self.capacity;
        let count = data.remaining().min(room()).min(self.capacity - at);
        if count == 0 {
            return false;
        }
        // SAFETY: the receiver is done with these bytes, and reads them again only after the store below.
        data.copy_to_slice(unsafe { ring.inbox.bytes_mut(ring.data + at..ring.data + at + count) });
        ring.written.store(written.wrapping_add(count as u32), SeqCst);
        self.wake(receiver);
        true
    }

    /// Shows `take` the next bytes from `sender`, and returns whether there were any.
    pub fn read(&mut self, sender: usize, take: impl FnOnce(&[u8])) -> bool {
        let ring = self.ring(sender, self.own);
        let read = ring.read.load(SeqCst);
        let at = read as usize % self.capacity;
        let count = (ring.written.load(SeqCst).wrapping_sub(read) as usize).min(self.capacity - at);
        if count == 0 {
            return false;
        }
        // SAFETY: the sender has written these bytes, and reuses them only after the store below.
        take(unsafe { ring.inbox.bytes(ring.data + at..ring.data + at + count) });
        ring.read.store(read.wrapping_add(count as u32), SeqCst);
        if ring.is_full.swap(0, SeqCst) == 1 {
            self.wake(sender);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    fn stream(sender: usize, receiver: usize) -> Vec<u8> {
        let len = if sender == receiver { 0 } else { 3 * LARGEST_RING + 1000 * sender + receiver };
        (0..len).map(|at| (at % 251 + sender * 3 + receiver) as u8).collect()
    }

    /// Sleeps whenever it is stuck, so a lost wake-up fails the test.
    fn talk(mut rings: Rings, own: usize, processes: usize) -> Vec<Vec<u8>> {
        let streams: Vec<_> = (0..processes).map(|other| stream(own, other)).collect();
        let mut unsent: Vec<&[u8]> = streams.iter().map(Vec::as_slice).collect();
        let mut missing: usize = (0..processes).map(|other| stream(other, own).len()).sum();
        let mut received = vec![Vec::new(); processes];
        let mut doorbell = rings.doorbell().unwrap();
        while missing > 0 || unsent.iter().any(|rest| !rest.is_empty()) {
            rings.announce_sleep();
            let mut has_moved = false;
            for other in (0..processes).filter(|&other| other != own) {
                has_moved |= rings.write(other, &mut Buf::take(&mut unsent[other], 300_007));
                has_moved |= rings.read(other, |bytes| {
                    received[other].extend_from_slice(bytes);
                    missing -= bytes.len();
                });
            }
            if !has_moved {
                let waiting = &mut [PollFd::new(&doorbell, PollFlags::IN)];
                assert_eq!(poll(waiting, Some(&Timespec { tv_sec: 30, tv_nsec: 0 })), Ok(1));
                assert!(doorbell.read(&mut [0; 64]).unwrap() > 0);
            }
        }
        received
    }

    #[test]
    fn streams_longer_than_their_rings_arrive_whole_and_wake_sleepers() {
        const PROCESSES: usize = 3;
        let inboxes = [(); PROCESSES].map(|()| Inbox::create(PROCESSES).unwrap());
        let addresses = inboxes.each_ref().map(Inbox::address);
        let open = |(own, inbox)| Rings::open(inbox, own, &addresses).unwrap();
        let all: Vec<Rings> = inboxes.into_iter().enumerate().map(open).collect();
        let start = |(own, rings)| std::thread::spawn(move || talk(rings, own, PROCESSES));
        let threads: Vec<_> = all.into_iter().enumerate().map(start).collect();
        for (own, thread) in threads.into_iter().enumerate() {
            for (other, received) in thread.join().unwrap().into_iter().enumerate() {
                assert!(received == stream(other, own), "from {other} to {own}");
            }
        }
    }
}
