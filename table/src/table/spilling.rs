//! What a table does besides if its cold rows are on a disk. For other tables, all of it is free.

use std::io;

use super::rows::Table;
use crate::spill::{DiskUsage, LookAhead};

impl Table {
    pub fn disk_usage(&self) -> Option<DiskUsage> {
        self.rows.spill.as_ref().map(|spill| spill.usage())
    }

    /// What brings the rows of `ids` into memory before they are read.
    pub fn look_ahead(&self, ids: &[u64]) -> Option<LookAhead> {
        let store = self.rows.spill.clone()?;
        Some(LookAhead { store, slots: self.rows.find(ids) })
    }

    pub(super) fn fetch(&self, ids: &[u64]) {
        if let Some(spill) = &self.rows.spill {
            spill.fetch(&self.rows.find(ids));
        }
    }

    /// Does all I/O that the next step or edit needs for the distinct `ids`, and changes nothing.
    pub fn prepare<'a>(&self, ids: impl Iterator<Item = &'a [u64]>) -> io::Result<()> {
        let Some(spill) = &self.rows.spill else { return Ok(()) };
        spill.note_index_bytes(true, self.counts.bytes());
        spill.prepare(&ids.flat_map(|ids| self.rows.find(ids)).collect::<Vec<_>>())
    }

    /// Lets the rows that `prepare` has kept in memory leave it again.
    pub fn end_change(&self) {
        if let Some(spill) = &self.rows.spill {
            spill.end_change();
        }
    }

    /// For a step that has failed half way.
    pub(super) fn spoil(&self) {
        if let Some(spill) = &self.rows.spill {
            spill.spoil();
        }
    }
}
