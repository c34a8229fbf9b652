//! How much memory a table may still take: its own cap, and its server's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Under a cap that evicts, counts get at most one part in this many, so that rows have room.
const COUNTS_SHARE: u64 = 4;

/// What happens when new rows would take more memory than allowed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WhenFull {
    Refuse,
    Evict,
    /// A budget knows no such cap, since it limits no table's rows.
    Spill,
}

/// A limit on the memory of rows, their optimizer state, counts and indexes.
#[derive(Clone, Copy, Debug)]
pub struct MemoryCap {
    pub bytes: u64,
    pub when_full: WhenFull,
}

/// The memory of all tables on a shard.
#[derive(Default)]
pub(crate) struct Pool {
    pub cap: Option<MemoryCap>,
    pub used: AtomicU64,
    /// The part of that which counts of ids take.
    pub counts: AtomicU64,
}

pub(crate) struct Budget {
    pub own: Option<MemoryCap>,
    pub pool: Arc<Pool>,
}

impl Budget {
    pub(crate) fn has(&self, when_full: WhenFull) -> bool {
        [self.own, self.pool.cap].iter().flatten().any(|cap| cap.when_full == when_full)
    }

    /// The bytes that a table's counts, which take `used`, may add within their share of each cap.
    pub(crate) fn room_for_counts(&self, used: u64) -> u64 {
        let usage = [(self.own, used), (self.pool.cap, self.pool.counts.load(Relaxed))];
        let rooms = usage
            .into_iter()
            .filter_map(|(cap, used)| Some((cap?.bytes / COUNTS_SHARE).saturating_sub(used)));
        rooms.min().unwrap_or(u64::MAX)
    }

    /// The bytes that a table of `used` bytes may add under the caps of this kind, once other tables
    /// have taken `reserved` more.
    pub(crate) fn room(&self, when_full: WhenFull, used: u64, reserved: u64) -> u64 {
        let usage = [(self.own, used), (self.pool.cap, self.pool.used.load(Relaxed) + reserved)];
        let rooms = usage.into_iter().filter_map(|(cap, used)| {
            cap.filter(|cap| cap.when_full == when_full).map(|cap| cap.bytes.saturating_sub(used))
        });
        rooms.min().unwrap_or(u64::MAX)
    }

    /// The most that a table could take if it first freed the `used` bytes that it has.
    pub(crate) fn most(&self, used: u64) -> u64 {
        let others = self.pool.used.load(Relaxed).saturating_sub(used);
        let shared = self.pool.cap.map(|cap| cap.bytes.saturating_sub(others));
        shared.unwrap_or(u64::MAX).min(self.own.map_or(u64::MAX, |cap| cap.bytes))
    }

    pub(crate) fn refund(&self, bytes: u64, of_counts: u64) {
        self.pool.used.fetch_sub(bytes, Relaxed);
        self.pool.counts.fetch_sub(of_counts, Relaxed);
    }

    pub(crate) fn charge_counts(&self, bytes: u64) {
        self.pool.counts.fetch_add(bytes, Relaxed);
        self.charge(bytes);
    }

    pub(crate) fn charge(&self, bytes: u64) {
        self.pool.used.fetch_add(bytes, Relaxed);
    }
}
