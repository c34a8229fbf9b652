//! Saving a table and loading it, and which checkpoints have it as it is.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rowferry_kernels::{Drift, Executor, read_caught_up};

use super::rows::{Table, Written};
use crate::file::{self, Layer, RowFile, Source};
use crate::history::History;
use crate::optimizer::Rule;
use crate::placement::partitions_of;
use crate::records::Records;

/// A file of the last layer. A table's history only grows from one layer to the next.
fn newest(layers: &[Vec<Source>]) -> Option<&Source> {
    layers.last()?.first()
}

impl Table {
    /// Writes the rows that `shard` of `shards` owns to a new file, or only what has changed.
    pub fn save(
        &self,
        path: &Path,
        shard: u32,
        shards: u32,
        only_changed: bool,
        executor: &Executor,
    ) -> io::Result<RowFile> {
        let written =
            self.write_to(&File::create_new(path)?, shard, shards, only_changed, executor);
        // Half a file is of no use, and would be in the way of a repeat.
        let written = written.inspect_err(|_| drop(fs::remove_file(path)))?;
        Ok(RowFile { name: path.file_name().unwrap_or_default().display().to_string(), ..written })
    }

    /// Like `save`, into an empty file. The result has no name.
    pub fn write_to(
        &self,
        out: &File,
        shard: u32,
        shards: u32,
        only_changed: bool,
        executor: &Executor,
    ) -> io::Result<RowFile> {
        let own = partitions_of(shard as usize, shards as usize);
        let stores = [&self.rows, &self.counts];
        let written = file::write(out, stores, &self.history, &own, only_changed, executor)?;
        Ok(RowFile { table: self.spec.name.clone(), shard, shards, steps: self.steps, ..written })
    }

    /// Fills an empty table from a full checkpoint and then from each increment on it.
    pub fn load(
        &mut self,
        layers: &[Vec<Source>],
        steps: u64,
        executor: &Executor,
    ) -> io::Result<()> {
        self.history = newest(layers).map_or(History::of(&[]), Source::history);
        self.fill(steps, |stores| file::load(stores, layers, None, executor))
    }

    /// Like `load`, but takes only the weights, from files of any optimizer. The state is fresh, and
    /// so is the step count, unless that is what ages go by.
    pub fn load_weights(
        &mut self,
        layers: &[Vec<Source>],
        steps: u64,
        executor: &Executor,
    ) -> io::Result<()> {
        let Some(newest) = newest(layers) else { return Ok(()) };
        let (history, stride) = (newest.history(), newest.stride());
        let spec = self.spec.clone();
        let convert = |records: &[f32]| {
            let places: Vec<u32> = (0..(records.len() / stride) as u32).collect();
            let mut weights = vec![0.0; places.len() * spec.width];
            let gap = |stamp| history.gap(stamp);
            read_caught_up(&gap, (records, stride), spec.width, &places, &mut weights);
            spec.fresh_records(&weights, 0)
        };
        self.history = History::starting_from(Drift { ww: history.whole().ww, ..Drift::NONE });
        let keeps_steps = self.rows.tracks_age() || spec.rule == Rule::None;
        let steps = if keeps_steps { steps } else { 0 };
        self.fill(steps, |stores| file::load(stores, layers, Some(&convert), executor))
    }

    /// Lets `read` add rows and counts as of `steps`. Their memory is charged even if it fails.
    pub(super) fn fill(
        &mut self,
        steps: u64,
        read: impl FnOnce([&mut Records; 2]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.steps = steps;
        *self.norms.get_mut() = None;
        self.rows.now = steps as u32;
        self.counts.now = steps as u32;
        let rows_before = self.rows.bytes();
        let counts_before = self.counts.bytes();
        let outcome = read([&mut self.rows, &mut self.counts]);
        self.budget.charge(self.rows.bytes() - rows_before);
        self.budget.charge_counts(self.counts.bytes() - counts_before);
        if let Some(spill) = &self.rows.spill {
            spill.note_index_bytes(true, self.counts.bytes());
        }
        outcome
    }

    /// The checkpoint that has the table as it is, unless someone has removed or replaced that since.
    pub fn saved_in(&self) -> Option<String> {
        let last = self.checkpoint.last()?;
        self.checkpoint.iter().all(Layer::is_in_place).then(|| last.folder.clone())
    }

    /// Whether it is known what has changed since this checkpoint.
    pub fn knows_changes_since(&self, checkpoint: u64) -> bool {
        self.saved_as == Some(checkpoint)
            && self.rows.knows_changes()
            && self.counts.knows_changes()
    }

    /// Notes that the table is now just what this file, with its base, holds.
    pub fn note_saved(&mut self, written: Written) {
        self.saved_as = Some(written.checkpoint);
        self.written = Some(written);
        self.rows.forget_changes();
        self.counts.forget_changes();
    }

    /// Whether the table is just what it wrote for this checkpoint.
    pub fn is_written_for(&self, checkpoint: u64) -> bool {
        self.written.as_ref().is_some_and(|written| written.checkpoint == checkpoint)
    }

    /// Notes that what it wrote for this checkpoint is now part of a whole one in `folder`.
    pub fn note_published(&mut self, checkpoint: u64, folder: &str) {
        let written = self.written.as_ref().filter(|it| it.checkpoint == checkpoint);
        let Some(Written { base, file, .. }) = written else { return };
        let mut layers = match (base, &self.published) {
            (None, _) => Vec::new(),
            (Some(base), Some((last, layers))) if base == last => layers.clone(),
            // A repeat, or an increment on a base that was never published.
            _ => return,
        };
        layers.push(Layer { folder: folder.to_owned(), files: vec![file.clone()] });
        self.published = Some((checkpoint, layers.clone()));
        self.checkpoint = layers;
    }
}
