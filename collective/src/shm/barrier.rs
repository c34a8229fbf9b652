//! The barrier that orders all access to shared memory, on counters at the start of each mailbox.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rowferry_shm::Segment;
use rustix::thread::futex::{self, Flags, Timespec};
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::wait::Backoff;
use crate::{Result, Signature, WaitPolicy};

/// What different ranks write lies this far apart, since CPUs fetch cache lines in pairs.
pub(super) const CACHE_LINE_PAIR: usize = 128;
/// The barrier's part of a mailbox.
pub(super) const COUNTER_BYTES: usize = 2 * CACHE_LINE_PAIR;

const SPINS_PER_CLOCK_READ: usize = 32;
const CORE_CHANGE_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct Barrier {
    rank: usize,
    mailboxes: Arc<[Segment]>,
    /// The number of barriers that this rank has entered, wrapping.
    phase: u32,
    last_core_change: Cell<Option<Instant>>,
    wait_policy: WaitPolicy,
}

impl Barrier {
    pub(super) fn new(rank: usize, mailboxes: Arc<[Segment]>, wait_policy: WaitPolicy) -> Self {
        Self { rank, mailboxes, phase: 0, last_core_change: Cell::new(None), wait_policy }
    }

    fn phase_of(&self, rank: usize) -> &AtomicU32 {
        self.mailboxes[rank].counter(0)
    }

    /// Where the rank ran when it last entered a barrier.
    fn cpu_of(&self, rank: usize) -> &AtomicU32 {
        self.mailboxes[rank].counter(size_of::<u32>())
    }

    fn sleepers_on(&self, rank: usize) -> &AtomicU32 {
        self.mailboxes[rank].counter(CACHE_LINE_PAIR)
    }

    fn has_arrived(&self, rank: usize) -> bool {
        self.phase_of(rank).load(SeqCst) != self.phase.wrapping_sub(1)
    }

    /// Returns once every rank has entered this barrier; their earlier writes are then visible.
    pub(super) fn pass(&mut self, call: &Signature) -> Result<()> {
        self.phase = self.phase.wrapping_add(1);
        self.cpu_of(self.rank).store(sched_getcpu() as u32, Relaxed);
        self.phase_of(self.rank).store(self.phase, SeqCst);
        if self.sleepers_on(self.rank).load(SeqCst) > 0 {
            // Sleepers also wake by themselves, so a failure here costs time only.
            let _ = futex::wake(self.phase_of(self.rank), Flags::empty(), i32::MAX as u32);
        }
        let mut awaited =
            (0..self.mailboxes.len()).filter(|&rank| !self.has_arrived(rank)).peekable();
        if awaited.peek().is_none() {
            return Ok(());
        }
        let deadline = self.wait_policy.deadline(call);
        for rank in awaited {
            while !self.has_arrived(rank) {
                match deadline.backoff() {
                    Backoff::Spin => self.spin_on(rank),
                    Backoff::Yield if self.should_change_core(rank) => self.change_core(),
                    Backoff::Yield => std::thread::yield_now(),
                    Backoff::Sleep if self.sleep_on(rank) => {}
                    Backoff::Sleep => deadline.check(|| {
                        (0..self.mailboxes.len()).filter(|&r| !self.has_arrived(r)).collect()
                    })?,
                }
            }
        }
        Ok(())
    }

    /// Whether this rank should leave its core to `rank`. Ranks that wake each other end up on one
    /// core, and the kernel can take a tenth of a second to part them.
    fn should_change_core(&self, rank: usize) -> bool {
        self.wait_policy.may_spin
            && rank < self.rank
            && self.cpu_of(rank).load(Relaxed) == sched_getcpu() as u32
            && self
                .last_core_change
                .get()
                .is_none_or(|moved| moved.elapsed() > CORE_CHANGE_INTERVAL)
    }

    /// Moves this thread to another of its cores, and leaves its affinity as it was.
    fn change_core(&self) {
        self.last_core_change.set(Some(Instant::now()));
        let Ok(allowed) = sched_getaffinity(None) else { return };
        let mut others = allowed;
        others.unset(sched_getcpu());
        if sched_setaffinity(None, &others).is_ok() {
            let _ = sched_setaffinity(None, &allowed);
        }
    }

    fn spin_on(&self, rank: usize) {
        for _ in 0..SPINS_PER_CLOCK_READ {
            if self.has_arrived(rank) {
                return;
            }
            std::hint::spin_loop();
        }
    }

    /// Sleeps for a moment, or until `rank` arrives; returns whether it has.
    fn sleep_on(&self, rank: usize) -> bool {
        let previous = self.phase.wrapping_sub(1);
        let timeout = Timespec { tv_sec: 0, tv_nsec: WaitPolicy::POLL.subsec_nanos().into() };
        self.sleepers_on(rank).fetch_add(1, SeqCst);
        // Timeouts, signals and a changed word all mean the same: look again.
        let _ = futex::wait(self.phase_of(rank), Flags::empty(), previous, Some(&timeout));
        self.sleepers_on(rank).fetch_sub(1, SeqCst);
        self.has_arrived(rank)
    }
}
