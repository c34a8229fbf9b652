//! Which rows make up each global batch, and which of them are a worker's.
//!
//! A pass puts the rows in a sequence, and a *position* is an index into it. Step `s` is the
//! positions from `s * batch` on, cut into one run for each worker. The sequence is permuted only
//! inside *windows* of consecutive rows, so a worker holds its part of one window at a time.

use std::ops::Range;

use super::random::Random;

/// The most rows that are shuffled together: 41 MB of ids over all workers, with 39 fields.
/// Changing it changes every batch.
pub const SHUFFLE_WINDOW: u64 = 1 << 17;
/// Unshuffled rows are read ahead only to spread the cost of checking the file for changes.
const READ_AHEAD_WINDOW: u64 = 1 << 12;

/// One worker's place among those that share each global batch.
#[derive(Clone, Copy, Debug)]
pub struct Worker {
    pub rank: usize,
    pub world_size: usize,
}

impl Worker {
    /// A single worker, which gets every row.
    pub const ALONE: Worker = Worker { rank: 0, world_size: 1 };
}

#[derive(Clone, Copy)]
pub(crate) enum Order {
    AsStored,
    Shuffled { seed: u64, epoch: u64 },
}

/// The arithmetic of a pass, with no I/O.
pub(super) struct Schedule {
    pub(super) rows: u64,
    pub(super) batch: u64,
    pub(super) order: Order,
    pub(super) worker: Worker,
}

impl Schedule {
    pub(super) fn steps(&self) -> u64 {
        self.rows.div_ceil(self.batch)
    }

    /// This worker's positions in `step`. In rank order, the workers' runs are the global batch.
    pub(super) fn own_positions(&self, step: u64) -> Range<u64> {
        let start = step * self.batch;
        let size = self.batch.min(self.rows - start);
        let cut = |rank: usize| start + size * rank as u64 / self.worker.world_size as u64;
        cut(self.worker.rank)..cut(self.worker.rank + 1)
    }

    pub(super) fn own_positions_in(&self, window: Range<u64>) -> impl Iterator<Item = u64> {
        (window.start / self.batch..window.end.div_ceil(self.batch)).flat_map(move |step| {
            let own = self.own_positions(step);
            own.start.max(window.start)..own.end.min(window.end)
        })
    }

    /// The window around `position`, and the row at each of its positions, both from its start.
    pub(super) fn window_at(&self, position: u64) -> (Range<u64>, Vec<u32>) {
        let size = match self.order {
            Order::AsStored => READ_AHEAD_WINDOW,
            // Even sizes, so that an epoch does not end on a few rows that are hardly shuffled.
            Order::Shuffled { .. } => self.rows.div_ceil(self.rows.div_ceil(SHUFFLE_WINDOW)),
        };
        let index = position / size;
        let window = index * size..self.rows.min((index + 1) * size);
        let mut rows: Vec<u32> = (0..(window.end - window.start) as u32).collect();
        if let Order::Shuffled { seed, epoch } = self.order {
            Random::new([seed, epoch, index]).shuffle(&mut rows);
        }
        (window, rows)
    }
}
