//! What a table offers if its cold rows are on a disk.

use rowferry_pserver::{Selection, proto};
use serde::Serialize;

use super::handle::Table;
use crate::Result;

/// What a table that spills has done since it was declared or loaded, on all shards together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DiskUsage {
    /// The memory of its hot rows and its index.
    pub memory_bytes: u64,
    /// The size of its spill files.
    pub file_bytes: u64,
    /// The stored rows that were looked up.
    pub lookups: u64,
    /// How many of them had to come from the disk.
    pub misses: u64,
    /// The bytes read from the disk.
    pub read_bytes: u64,
    /// The bytes written to it.
    pub written_bytes: u64,
    /// How long look-ups and steps have waited for the disk, on the shard where that was longest.
    pub wait_seconds: f64,
}

impl DiskUsage {
    fn of(usage: proto::DiskUsage) -> Self {
        Self {
            memory_bytes: usage.memory_bytes,
            file_bytes: usage.file_bytes,
            lookups: usage.lookups,
            misses: usage.misses,
            read_bytes: usage.read_bytes,
            written_bytes: usage.written_bytes,
            wait_seconds: usage.wait_seconds,
        }
    }

    /// The share of the look-ups that found their row in memory.
    pub fn hit_rate(&self) -> f64 {
        (1.0 - self.misses as f64 / self.lookups.max(1) as f64).max(0.0)
    }
}

impl Table {
    /// Starts to bring the rows of a later batch from the disk into memory. It changes no result,
    /// waits for nothing, and costs nothing if the table does not spill.
    pub fn look_ahead(&self, ids: &[u64]) -> Result<()> {
        if self.spills {
            self.look_ahead_to(&self.select(ids)?);
        }
        Ok(())
    }

    pub(crate) fn look_ahead_to(&self, selection: &Selection) {
        if self.spills {
            self.state.client().look_ahead(self.name(), selection);
        }
    }

    /// It is `None` if the table does not spill. This is no collective call.
    pub fn disk_usage(&self) -> Result<Option<DiskUsage>> {
        if !self.spills {
            return Ok(None);
        }
        let tables = self.query(|| self.state.client().describe())?;
        let own = tables.into_iter().find(|listed| listed.table.name == self.name());
        Ok(own.and_then(|own| own.state.disk).map(DiskUsage::of))
    }
}
