//! Moving a table to another shard, one partition at a time.
//!
//! A partition travels as the row file of shard `partition` of 1,024. It has the rows with their
//! optimizer state and ages, and the admission counts. Where eviction has got to belongs to the
//! whole table, and stays behind.

use std::path::Path;
use std::{io, slice};

use rowferry_kernels::Executor;

use super::rows::Table;
use crate::file::{self, RowFile, Source};
use crate::placement::PARTITIONS;

impl Table {
    /// Writes one partition to a new file.
    pub fn export_partition(
        &self,
        partition: usize,
        path: &Path,
        executor: &Executor,
    ) -> io::Result<RowFile> {
        self.check_owns(partition)?;
        self.save(path, partition as u32, PARTITIONS as u32, false, executor)
    }

    /// Replaces a partition with what a table of the same spec has exported to `folder`. This table
    /// must be empty or at the same step. The whole file is checked before anything changes.
    pub fn import_partition(
        &mut self,
        folder: &Path,
        file: &RowFile,
        executor: &Executor,
    ) -> io::Result<()> {
        let partition = file.shard as usize;
        if file.shards as usize != PARTITIONS {
            return Err(self.invalid(format!("{} is a whole shard, so load it", file.name)));
        }
        self.check_owns(partition)?;
        if !self.is_empty() && file.steps != self.steps {
            return Err(self.invalid(format!(
                "it is at step {}, but {} is of step {}; export the partition again",
                self.steps, file.name, file.steps
            )));
        }
        let wanted = partition..partition + 1;
        let other_rows = self.rows.len() as u64 - self.rows.unexpired(&wanted);
        self.check_room_for(other_rows.saturating_add(file.rows))
            .map_err(|why| io::Error::new(io::ErrorKind::OutOfMemory, why))?;
        let sources = Source::open_all(folder, slice::from_ref(file), &self.spec, &wanted)?;
        sources.iter().try_for_each(|source| source.verify(executor))?;
        self.remove_partition(partition);
        // The new records are not marked as changed, so the next checkpoint must be a full one.
        self.saved_as = None;
        if let Some(source) = sources.first() {
            self.history = source.history();
        }
        self.fill(file.steps, |mut stores| file::apply(&mut stores, &sources, None, executor))
    }

    /// Forgets the rows and counts of one partition.
    pub fn remove_partition(&mut self, partition: usize) {
        self.note_change();
        for records in [&mut self.rows, &mut self.counts] {
            let mut found = Vec::new();
            for run in records.runs(&(partition..partition + 1)) {
                records.visit(run, false, |id, slot| found.push((id, slot)));
            }
            for (id, slot) in found {
                records.remove(id, slot);
            }
        }
    }

    fn check_owns(&self, partition: usize) -> io::Result<()> {
        let own = &self.partitions;
        if own.contains(&partition) {
            return Ok(());
        }
        Err(self.invalid(format!("this shard has partitions {own:?}, and not {partition}")))
    }

    fn invalid(&self, why: String) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidInput, format!("table {:?}: {why}", self.spec.name))
    }
}
