//! One shard of one table as a safetensors file. `docs/checkpoints.md` specifies it.
//!
//! Records are grouped by partition, and each group has its own checksum. So a shard of another
//! job reads and checks just the partitions that it owns.

mod layout;
mod read;
mod write;

use std::path::PathBuf;

pub(crate) use read::Source;

use super::Table;
use super::store::Store;
use crate::proto::RowFile;

/// Values move between a file and a table about this many at a time.
const CHUNK_VALUES: usize = 1 << 16;

/// Where a table is on disk, just as it is in memory.
#[derive(Default)]
pub(crate) struct Copies {
    /// The last file written, which may never become part of a checkpoint.
    pub written: Option<Written>,
    /// The folder of a whole checkpoint.
    pub checkpoint: Option<String>,
}

/// What a save wrote, for a repeat of its call.
pub(crate) struct Written {
    pub checkpoint: u64,
    pub base: Option<u64>,
    pub path: PathBuf,
    pub file: RowFile,
}

impl Table {
    /// In the order of [`layout::STORES`].
    fn stores(&self) -> [&Store; 2] {
        [&self.rows, &self.counts]
    }

    /// Whether it is known what has changed since this checkpoint.
    pub(crate) fn knows_changes_since(&self, checkpoint: u64) -> bool {
        self.saved_as == Some(checkpoint) && self.stores().iter().all(|store| store.knows_changes())
    }

    /// Notes that the table is now just what this file, with its base, holds.
    pub(crate) fn note_saved(&mut self, written: Written) {
        self.saved_as = Some(written.checkpoint);
        self.copies.written = Some(written);
        self.rows.forget_changes();
        self.counts.forget_changes();
    }
}
