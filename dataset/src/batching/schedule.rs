//! Which rows make up each global batch, and which of them are a worker's.
//!
//! A pass puts the rows in a sequence, and a *position* is an index into it. Step `s` is the
//! positions from `s * batch` on, cut into one run for each worker. A worker holds its rows for one
//! *window* of positions at a time. docs/data.md defines the orders, and changing one changes every batch.

use std::ops::Range;

use super::random::{Permutation, Random};

/// About the most rows that are held together: 41 MB of ids over all workers, with 39 fields.
pub const SHUFFLE_WINDOW: u64 = 1 << 17;
/// Neighbours that are read together, since a disk is too slow at fetching single rows.
pub(crate) const BLOCK_ROWS: u64 = 32;
/// A window of blocks can be smaller, since its rows come from everywhere.
const BLOCK_WINDOW: u64 = 1 << 16;
/// The rows of a window that are mixed with each other.
const GROUP_ROWS: usize = 4096;
const UNSHUFFLED_WINDOW: u64 = 1 << 12;
const NOT_OURS: u32 = u32::MAX;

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

/// How the training rows are shuffled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// Any row may come at any time.
    Shuffle,
    /// A row stays in its window.
    File,
}

#[derive(Clone, Copy)]
pub(crate) struct Shuffle {
    pub(crate) order: Order,
    pub(crate) seed: u64,
    pub(crate) epoch: u64,
}

/// The arithmetic of a pass, with no I/O.
pub(super) struct Schedule {
    pub(super) rows: u64,
    pub(super) batch: u64,
    pub(super) shuffle: Option<Shuffle>,
    pub(super) worker: Worker,
}

#[derive(Default)]
pub(super) struct Window {
    pub(super) positions: Range<u64>,
    /// This worker's, in the order in which they are best read.
    pub(super) rows: Vec<u64>,
    /// For each of this worker's positions, from the window's start, its index in `rows`.
    pub(super) row_at: Vec<u32>,
}

impl Window {
    fn new(positions: Range<u64>) -> Window {
        let row_at = vec![0; (positions.end - positions.start) as usize];
        Window { positions, rows: Vec::new(), row_at }
    }

    fn add(&mut self, row: u64, offset: u32) {
        self.row_at[offset as usize] = self.rows.len() as u32;
        self.rows.push(row);
    }
}

impl Schedule {
    pub(super) fn steps(&self) -> u64 {
        self.rows.div_ceil(self.batch)
    }

    /// This worker's positions in `step`. In rank order, the workers' runs are the global batch.
    pub(super) fn own_positions(&self, step: u64) -> Range<u64> {
        let start = step * self.batch;
        let own = self.own_places(self.batch.min(self.rows - start));
        start + own.start..start + own.end
    }

    /// This worker's places in a batch of `size` rows.
    fn own_places(&self, size: u64) -> Range<u64> {
        let cut = |rank: usize| size * rank as u64 / self.worker.world_size as u64;
        cut(self.worker.rank)..cut(self.worker.rank + 1)
    }

    pub(super) fn window_at(&self, position: u64) -> Window {
        match self.shuffle {
            Some(shuffle) if shuffle.order == Order::Shuffle && self.rows > SHUFFLE_WINDOW => {
                self.window_of_blocks(position / self.batch, shuffle)
            }
            _ => self.window_of_neighbours(position),
        }
    }

    fn window_of_neighbours(&self, position: u64) -> Window {
        let size = match self.shuffle {
            None => UNSHUFFLED_WINDOW,
            // Even sizes, so that an epoch does not end on a few rows that are hardly shuffled.
            Some(_) => self.rows.div_ceil(self.rows.div_ceil(SHUFFLE_WINDOW)),
        };
        let index = position / size;
        let Range { start, end } = index * size..self.rows.min((index + 1) * size);
        let mut row_at: Vec<u32> = (0..(end - start) as u32).collect();
        if let Some(Shuffle { seed, epoch, .. }) = self.shuffle {
            Random::new([seed, epoch, index]).shuffle(&mut row_at);
        }
        let mut offset_of = vec![NOT_OURS; row_at.len()];
        for step in start / self.batch..end.div_ceil(self.batch) {
            let own = self.own_positions(step);
            for position in own.start.max(start)..own.end.min(end) {
                let offset = (position - start) as usize;
                offset_of[row_at[offset] as usize] = offset as u32;
            }
        }
        let mut window = Window::new(start..end);
        for (row, offset) in (start..).zip(offset_of).filter(|&(_, offset)| offset != NOT_OURS) {
            window.add(row, offset);
        }
        window
    }

    /// The window is filled with blocks from anywhere, a group at a time: first place 0 of all its
    /// batches, then place 1 and so on. So each batch draws on all groups, while a worker, whose
    /// places are neighbours, reads only its share of the blocks.
    fn window_of_blocks(&self, step: u64, Shuffle { seed, epoch, .. }: Shuffle) -> Window {
        let steps = u128::from(self.steps());
        let windows = steps.min(self.rows.div_ceil(BLOCK_WINDOW).into());
        let index = ((u128::from(step) + 1) * windows - 1) / steps;
        let start_of = |index: u128| self.rows.min((index * steps / windows) as u64 * self.batch);
        let mut window = Window::new(start_of(index)..start_of(index + 1));

        let length = window.row_at.len() as u64;
        let full_steps = length / self.batch;
        let last_size = length % self.batch;
        let mut offset_of = vec![NOT_OURS; length as usize];
        let mut claim = |step: u64, place: u64| {
            let turn = place * full_steps + place.min(last_size) + step;
            offset_of[turn as usize] = (step * self.batch + place) as u32;
        };
        for place in self.own_places(self.batch) {
            for step in 0..full_steps {
                claim(step, place);
            }
        }
        for place in self.own_places(last_size) {
            claim(full_steps, place);
        }

        let blocks = Permutation::new(self.rows / BLOCK_ROWS, Random::new([seed, epoch, u64::MAX]));
        let mut latest = (u64::MAX, 0);
        let starts = (window.positions.start..).step_by(GROUP_ROWS);
        for (start, group) in starts.zip(offset_of.chunks_mut(GROUP_ROWS)) {
            if group.iter().all(|&offset| offset == NOT_OURS) {
                continue;
            }
            Random::new([seed, epoch, start]).shuffle(group);
            for (at, &offset) in (start..).zip(&*group).filter(|&(_, &offset)| offset != NOT_OURS) {
                if latest.0 != at / BLOCK_ROWS {
                    latest = (at / BLOCK_ROWS, blocks.get(at / BLOCK_ROWS));
                }
                window.add(latest.1 * BLOCK_ROWS + at % BLOCK_ROWS, offset);
            }
        }
        window
    }
}
