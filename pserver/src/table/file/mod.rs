//! One shard of one table as a safetensors file. `docs/checkpoints.md` specifies it.
//!
//! Records are grouped by partition, and each group has its own checksum. So a shard of another
//! job reads and checks just the partitions that it owns.

mod layout;
mod read;
mod write;

pub(crate) use read::Source;

use super::Table;
use super::store::Store;

/// Values move between a file and a table about this many at a time.
const CHUNK_VALUES: usize = 1 << 16;

impl Table {
    /// In the order of [`layout::STORES`].
    fn stores(&self) -> [&Store; 2] {
        [&self.rows, &self.counts]
    }

    /// Whether it is known what has changed since this checkpoint.
    pub(crate) fn knows_changes_since(&self, checkpoint: u64) -> bool {
        self.saved_as == Some(checkpoint) && self.stores().iter().all(|store| store.knows_changes())
    }

    /// Notes that the table is now just what this checkpoint holds.
    pub(crate) fn note_saved(&mut self, checkpoint: u64) {
        self.saved_as = Some(checkpoint);
        self.rows.forget_changes();
        self.counts.forget_changes();
    }
}
