//! One shard of one table as a safetensors file. `docs/checkpoints.md` specifies it.
//!
//! Records are grouped by partition, and each group has its own checksum. So a shard of another
//! job reads and checks just the partitions that it owns.

mod layout;
mod read;
mod write;

use std::path::PathBuf;

pub(crate) use read::{Source, is_in_place};

use super::Table;
use super::store::Store;
use crate::proto::{Layer, RowFile};

/// Values move between a file and a table about this many at a time.
const CHUNK_VALUES: usize = 1 << 16;

/// Where a table is on disk, just as it is in memory.
#[derive(Default)]
pub(crate) struct Copies {
    /// The last file written, which may never become part of a checkpoint.
    pub written: Option<Written>,
    /// This shard's files in a whole checkpoint, after those in its bases. Or else none.
    pub checkpoint: Vec<Layer>,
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

    /// Whether the table is just what it wrote for this checkpoint.
    pub(crate) fn is_written_for(&self, checkpoint: u64) -> bool {
        self.copies.written.as_ref().is_some_and(|written| written.checkpoint == checkpoint)
    }

    /// Notes that what it wrote for this checkpoint is now part of a whole one in `folder`.
    pub(crate) fn note_published(&mut self, checkpoint: u64, folder: &str) {
        let written = self.copies.written.as_ref().filter(|it| it.checkpoint == checkpoint);
        let Some(Written { base, file, .. }) = written else { return };
        let mut layers = match (base, &self.published) {
            (None, _) => Vec::new(),
            (Some(base), Some((last, layers))) if base == last => layers.clone(),
            // A repeat, or an increment on a base that was never published.
            _ => return,
        };
        layers.push(Layer { folder: folder.to_owned(), files: vec![file.clone()] });
        self.published = Some((checkpoint, layers.clone()));
        self.copies.checkpoint = layers;
    }
}
