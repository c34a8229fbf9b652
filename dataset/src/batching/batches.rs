//! Reads one worker's rows a window at a time, and gathers its batches from them.

use std::ops::Range;

use super::batch::{Batch, BatchBuilder};
use super::schedule::{Order, Schedule, Worker};
use crate::error::DataError;

/// A table that can be read forwards.
pub(crate) trait RowSource: Send {
    /// Appends row number `row` to `examples`. Each call names a later row than the one before.
    fn read(&mut self, row: u64, examples: &mut BatchBuilder) -> Result<(), DataError>;

    /// Fails if what was read so far may differ from what was counted.
    fn check_unchanged(&self) -> Result<(), DataError> {
        Ok(())
    }
}

/// One worker's batches for one pass: exactly ceil(rows / batch) of them, empty ones included.
/// It ends after an error.
pub struct Batches<'a> {
    source: Box<dyn RowSource + 'a>,
    first_row: u64,
    schedule: Schedule,
    step: u64,
    /// The positions that are loaded.
    window: Range<u64>,
    /// This worker's rows of the window, in file order.
    examples: BatchBuilder,
    /// For each of this worker's positions in the window, its index in `examples`.
    example_at: Vec<u32>,
}

impl<'a> Batches<'a> {
    pub(crate) fn new(
        source: Box<dyn RowSource + 'a>,
        examples: BatchBuilder,
        rows: Range<u64>,
        order: Order,
        worker: Worker,
        batch: usize,
    ) -> Batches<'a> {
        assert!(batch > 0, "a batch needs at least one row");
        assert!(worker.rank < worker.world_size, "{worker:?} is not one of the workers");
        Batches {
            source,
            first_row: rows.start,
            schedule: Schedule { rows: rows.end - rows.start, batch: batch as u64, order, worker },
            step: 0,
            window: 0..0,
            examples,
            example_at: Vec::new(),
        }
    }

    /// Skips ahead to batch number `step`. Earlier windows are not encoded.
    #[must_use]
    pub fn starting_at(mut self, step: u64) -> Self {
        self.step = self.step.max(step);
        self
    }

    fn assemble(&mut self, step: u64) -> Result<Batch, DataError> {
        let Range { mut start, end } = self.schedule.own_positions(step);
        let mut batch = self.examples.empty_like();
        batch.reset((end - start) as usize);
        while start < end {
            if !self.window.contains(&start) {
                let loaded = self.load_window_at(start);
                // A change to the file explains whatever else went wrong.
                self.source.check_unchanged().and(loaded)?;
            }
            let run = end.min(self.window.end) - start;
            let examples = &self.example_at[(start - self.window.start) as usize..][..run as usize];
            batch.gather(&self.examples, examples);
            start += run;
        }
        Ok(batch.into_batch())
    }

    fn load_window_at(&mut self, position: u64) -> Result<(), DataError> {
        const NOT_OURS: u32 = u32::MAX;
        let (window, row_at) = self.schedule.window_at(position);
        let mut position_of = vec![NOT_OURS; row_at.len()];
        let mut own_rows = 0;
        for position in self.schedule.own_positions_in(window.clone()) {
            let position = (position - window.start) as usize;
            position_of[row_at[position] as usize] = position as u32;
            own_rows += 1;
        }
        self.example_at = row_at; // Only its length matters from here on.
        self.examples.reset(own_rows);
        for (row, position) in (self.first_row + window.start..).zip(position_of) {
            if position != NOT_OURS {
                self.example_at[position as usize] = self.examples.len() as u32;
                self.source.read(row, &mut self.examples)?;
            }
        }
        self.window = window;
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
