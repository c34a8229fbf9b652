//! One memory cap for the stores of several tables.
//!
//! Their indexes come first. What those leave is shared evenly, except that a table which needs less
//! than its share leaves the rest to the others.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock, Weak};

use bytesize::ByteSize;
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
    /// Started once a table overflows. It ends with the pool.
    evictor: OnceLock<Sender<Weak<SpillStore>>>,
}

impl SpillPool {
    pub(crate) fn new(dir: PathBuf, cap: u64) -> Arc<Self> {
        let (cap, overhead) = (cap.into(), 0.into());
        Arc::new(Self { dir, cap, overhead, members: Mutex::default(), evictor: OnceLock::new() })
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

    pub(super) fn ask_evictor(&self, store: Weak<SpillStore>) {
        let start = || {
            let (sender, stores) = channel::<Weak<SpillStore>>();
            let run = move || {
                stores.iter().filter_map(|it| it.upgrade()).for_each(|it| it.keep_frames_free());
            };
            // Without the thread, callers make their own room.
            let _ = std::thread::Builder::new().name("rf-spill".to_owned()).spawn(run);
            sender
        };
        let _ = self.evictor.get_or_init(start).send(store);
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
        let needed = self.overhead.load(Relaxed) / (ROWS_SHARE - 1) * ROWS_SHARE;
        let [needed, cap] = [needed + needed / 64, self.cap()].map(ByteSize);
        let whose = match self.members.lock().len() {
            ..=1 => "this table".to_owned(),
            tables => format!("the {tables} tables that share the cap"),
        };
        let why = format!(
            "the index of spilled rows stays in memory, so by now the rows of {whose} need a cap of \
             {needed} on this shard, which has {cap}; raise the cap"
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
