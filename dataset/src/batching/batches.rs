//! Reads one worker's rows a window at a time, and gathers its batches from them.

use std::ops::Range;

use super::batch::{Batch, BatchBuilder};
use super::schedule::{Schedule, Shuffle, Window, Worker};
use super::subset::Subset;
use crate::error::DataError;

/// A table whose rows can be read in any order.
pub(crate) trait RowSource: Send {
    /// Appends the rows with these numbers to `examples`.
    fn read(&mut self, rows: &[u64], examples: &mut BatchBuilder) -> Result<(), DataError>;
}

/// One worker's batches for one pass: exactly ceil(rows / batch) of them, empty ones included.
/// It ends after an error.
pub struct Batches<'a> {
    source: Box<dyn RowSource + 'a>,
    subset: Subset,
    schedule: Schedule,
    step: u64,
    window: Window,
    /// One for each of the window's rows.
    examples: BatchBuilder,
}

impl<'a> Batches<'a> {
    pub(crate) fn new(
        source: Box<dyn RowSource + 'a>,
        examples: BatchBuilder,
        subset: Subset,
        shuffle: Option<Shuffle>,
        worker: Worker,
        batch: usize,
    ) -> Batches<'a> {
        assert!(batch > 0, "a batch needs at least one row");
        assert!(worker.rank < worker.world_size, "{worker:?} is not one of the workers");
        Batches {
            source,
            schedule: Schedule { rows: subset.len(), batch: batch as u64, shuffle, worker },
            subset,
            step: 0,
            window: Window::default(),
            examples,
        }
    }

    /// Over all workers.
    pub fn rows(&self) -> u64 {
        self.schedule.rows
    }

    /// Skips ahead to batch number `step`. Earlier windows are not read.
    #[must_use]
    pub fn starting_at(mut self, step: u64) -> Self {
        self.step = self.step.max(step);
        self
    }

    fn assemble(&mut self, step: u64) -> Result<Batch, DataError> {
        let Range { mut start, end } = self.schedule.own_positions(step);
        let first_place = start - step * self.schedule.batch;
        let mut batch = self.examples.empty_like();
        batch.reset((end - start) as usize);
        while start < end {
            if !self.window.positions.contains(&start) {
                self.load_window_at(start)?;
            }
            let Window { positions, row_at, .. } = &self.window;
            let run = end.min(positions.end) - start;
            let examples = &row_at[(start - positions.start) as usize..][..run as usize];
            batch.gather(&self.examples, examples);
            start += run;
        }
        Ok(Batch { first_place, ..batch.into_batch() })
    }

    fn load_window_at(&mut self, position: u64) -> Result<(), DataError> {
        self.window = self.schedule.window_at(position);
        let mut rows = std::mem::take(&mut self.window.rows);
        for row in &mut rows {
            *row = self.subset.row(*row);
        }
        self.examples.reset(rows.len());
        self.source.read(&rows, &mut self.examples)?;
        if let Subset::Mixed { factor, later, .. } = &self.subset {
            for (weight, _) in self.examples.weights().zip(rows).filter(|it| it.1 < later.start) {
                *weight *= factor;
            }
        }
        Ok(())
    }
}

impl Iterator for Batches<'_> {
    type Item = Result<Batch, DataError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.step >= self.schedule.steps() {
            return None;
        }
        let batch = self.assemble(self.step);
        self.step = if batch.is_ok() { self.step + 1 } else { self.schedule.steps() };
        Some(batch)
    }
}
