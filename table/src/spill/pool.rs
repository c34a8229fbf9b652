//! One memory cap for the stores of several tables.
//!
//! Their indexes come first. What those leave is shared evenly, except that a table which needs less
//! than its share leaves the rest to the others.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::store::SpillStore;

/// Rows keep at least one part in this many of the cap.
const ROWS_SHARE: u64 = 8;

pub(crate) struct SpillPool {
    pub(super) dir: PathBuf,
    cap: AtomicU64,
    /// What the tables take besides their rows.
    overhead: AtomicU64,
    members: Mutex<Vec<Weak<SpillStore>>>,
}

impl SpillPool {
    pub(crate) fn new(dir: PathBuf, cap: u64) -> Arc<Self> {
        let (cap, overhead) = (cap.into(), 0.into());
        Arc::new(Self { dir, cap, overhead, members: Mutex::default() })
    }

    pub(crate) fn cap(&self) -> u64 {
        self.cap.load(Relaxed)
    }

    pub(crate) fn move_cap(&self, bytes: u64) {
        self.cap.store(bytes, Relaxed);
        self.share_out();
    }

    pub(super) fn add(&self, store: &Arc<SpillStore>) {
        self.members.lock().push(Arc::downgrade(store));
        self.share_out();
    }

    /// Refuses to grow once the indexes leave too little for rows.
    pub(crate) fn check_room(&self) -> io::Result<()> {
        let fits = || self.overhead.load(Relaxed) <= self.cap() - self.cap() / ROWS_SHARE;
        if !fits() {
            // A table may have been dropped since.
            self.share_out();
        }
        if fits() {
            return Ok(());
        }
        let (overhead, cap) = (self.overhead.load(Relaxed), self.cap());
        let why = format!(
            "the index of spilled rows stays in memory, and takes {overhead} bytes of the {cap} \
             that the cap gives this shard; raise the cap, or set a min_count or a max_age"
        );
        Err(io::Error::new(io::ErrorKind::OutOfMemory, why))
    }

    pub(super) fn share_out(&self) {
        let mut members = self.members.lock();
        members.retain(|member| member.strong_count() > 0);
        let stores = members.iter().filter_map(Weak::upgrade);
        let mut stores: Vec<_> = stores.map(|store| (store.bytes_of_all_rows(), store)).collect();
        stores.sort_by_key(|&(wanted, _)| wanted);
        let overhead = stores.iter().map(|(_, store)| store.overhead()).sum();
        self.overhead.store(overhead, Relaxed);
        let mut left = self.cap().saturating_sub(overhead).max(self.cap() / ROWS_SHARE);
        for (at, (wanted, store)) in stores.iter().enumerate() {
            let share = left / (stores.len() - at) as u64;
            store.set_limit(share);
            left -= share.min(*wanted);
        }
    }
}
