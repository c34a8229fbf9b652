//! What the tables of one shard share.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rowferry_kernels::Executor;

use crate::budget::{MemoryCap, Pool, WhenFull};
use crate::placement::PARTITIONS;
use crate::spec::Spec;
use crate::spill::{SpillPool, check_spill_dir};
use crate::store::{MemoryStore, RowStore};

/// Who says where rows spill to.
#[derive(Clone)]
enum SpillDir {
    Tables,
    /// A server's callers do not choose where it writes.
    Server(Option<PathBuf>),
}

/// By the name of a cap and the first partition, since a server may hold replicas of two shards.
type SharedCaps = HashMap<(String, usize), Weak<SpillPool>>;

#[derive(Clone)]
pub struct Resources {
    pub(crate) pool: Arc<Pool>,
    /// Shares a pass over many rows.
    pub executor: Arc<Executor>,
    /// Makes the store of a table that does not spill, for records of so many values.
    pub new_store: Arc<dyn Fn(usize) -> Box<dyn RowStore> + Send + Sync>,
    spill_dir: SpillDir,
    /// Present if all tables spill, under one cap.
    spill_pool: Option<Arc<SpillPool>>,
    shared_caps: Arc<Mutex<SharedCaps>>,
}

impl Resources {
    /// For tables that have no cap but their own, and spill where they like.
    pub fn new(executor: Arc<Executor>) -> Self {
        Self {
            pool: Arc::default(),
            executor,
            new_store: Arc::new(|stride| Box::new(MemoryStore::new(stride))),
            spill_dir: SpillDir::Tables,
            spill_pool: None,
            shared_caps: Arc::default(),
        }
    }

    /// For tables that together stay under `cap`, and may spill only to `spill_dir`.
    pub fn of_server(
        cap: Option<MemoryCap>,
        spill_dir: Option<PathBuf>,
        executor: Arc<Executor>,
    ) -> Self {
        let spill = cap.filter(|cap| cap.when_full == WhenFull::Spill).zip(spill_dir.clone());
        Self {
            pool: Arc::new(Pool { cap: cap.filter(|_| spill.is_none()), ..Pool::default() }),
            spill_pool: spill.map(|(cap, dir)| SpillPool::new(dir, cap.bytes)),
            spill_dir: SpillDir::Server(spill_dir),
            ..Self::new(executor)
        }
    }

    /// Whether a table's rows depend on how much memory the others take.
    pub fn evicts(&self) -> bool {
        self.pool.cap.is_some_and(|cap| cap.when_full == WhenFull::Evict)
    }

    /// Refuses a table that wants to spill, and cannot here.
    pub fn check(&self, spec: &Spec) -> Result<(), String> {
        if spec.when_full != WhenFull::Spill {
            return Ok(());
        }
        let outcome = match (self.spill_dir(spec), &self.spill_dir) {
            _ if self.pool.cap.is_some() => {
                Err("this server's own cap does not spill; start it with --when-full spill".into())
            }
            (Some(dir), _) => check_spill_dir(dir),
            (None, SpillDir::Tables) => Err("it has no folder to spill to; give it one".into()),
            (None, _) => {
                Err("this server has no folder to spill to; start it with --spill-dir DIR".into())
            }
        };
        outcome.map_err(|why| format!("table {:?}: {why}", spec.name))
    }

    fn spill_dir<'a>(&'a self, spec: &'a Spec) -> Option<&'a Path> {
        match &self.spill_dir {
            SpillDir::Tables => spec.spill_dir.as_deref(),
            SpillDir::Server(dir) => dir.as_deref(),
        }
    }

    /// Whether the server's cap takes the place of those that tables have for spilling.
    pub(crate) fn spills_all(&self) -> bool {
        self.spill_pool.is_some()
    }

    /// The cap under which a table spills, if it does.
    pub(crate) fn spill_pool(
        &self,
        spec: &Spec,
        partitions: &Range<usize>,
    ) -> Option<Arc<SpillPool>> {
        if self.spills_all() {
            return self.spill_pool.clone();
        }
        let bytes = spec.max_bytes.filter(|_| spec.when_full == WhenFull::Spill)?;
        let bytes = share_of_cap(bytes, partitions);
        let dir = self.spill_dir(spec)?.to_owned();
        let Some(name) = spec.cap_name.clone() else { return Some(SpillPool::new(dir, bytes)) };
        let mut caps = self.shared_caps.lock();
        caps.retain(|_, pool| pool.strong_count() > 0);
        let shared = caps.entry((name, partitions.start)).or_default();
        let pool = shared.upgrade().unwrap_or_else(|| SpillPool::new(dir, bytes));
        *shared = Arc::downgrade(&pool);
        pool.move_cap(bytes);
        Some(pool)
    }
}

/// The part of a table's cap that falls to `partitions`.
pub(crate) fn share_of_cap(bytes: u64, partitions: &Range<usize>) -> u64 {
    (u128::from(bytes) * partitions.len() as u128 / PARTITIONS as u128) as u64
}
