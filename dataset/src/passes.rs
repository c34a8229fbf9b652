//! The passes over a dataset. Each gives one worker its part of every global batch.
//!
//! They panic if `batch` is 0, or if the worker's rank is not below its world size.

use std::ops::Range;

use crate::batching::{BatchBuilder, Batches, Order, Sample, Shuffle, Subset, Worker};
use crate::dataset::Dataset;

/// How far learning the held-out rows may move the rate of positives, as a share of the rarer label.
const TOLERATED_SHIFT: f64 = 0.02;

/// The training rows that go along with the held-out ones when those are learnt. Alone, the end of a
/// sorted file would pull the whole model its way.
#[derive(Clone, Copy, Debug)]
pub struct Replay {
    pub rows: u64,
    /// What their weights are multiplied by.
    pub factor: f32,
}

impl Dataset {
    /// The rows in one epoch, over all workers.
    pub fn epoch_rows(&self) -> u64 {
        self.train_rows() - self.set_aside.count
    }

    /// Those of `--valid`, or else those that are set aside.
    pub fn valid_rows(&self) -> u64 {
        self.valid_subset().len()
    }

    fn valid_subset(&self) -> Subset {
        let start = self.test_range().end;
        match self.given_valid_rows() {
            0 => Subset::Chosen(self.set_aside),
            rows => Subset::All(start..start + rows),
        }
    }

    /// An epoch, shuffled.
    pub fn train_batches(
        &self,
        worker: Worker,
        batch: usize,
        order: Order,
        seed: u64,
        epoch: u64,
    ) -> Batches<'_> {
        let shuffle = Shuffle { order, seed, epoch };
        self.batches(Subset::Others(self.set_aside), Some(shuffle), worker, batch)
    }

    /// In file order.
    pub fn valid_batches(&self, worker: Worker, batch: usize) -> Batches<'_> {
        self.batches(self.valid_subset(), None, worker, batch)
    }

    /// In file order.
    pub fn test_batches(&self, worker: Worker, batch: usize) -> Batches<'_> {
        self.batches(Subset::All(self.test_range()), None, worker, batch)
    }

    /// The rows that are set aside, shuffled.
    pub fn set_aside_batches(&self, worker: Worker, batch: usize, seed: u64) -> Batches<'_> {
        let shuffle = Shuffle { order: Order::Shuffle, seed, epoch: u64::MAX };
        self.batches(Subset::Chosen(self.set_aside), Some(shuffle), worker, batch)
    }

    /// The held-out rows, shuffled among those of [`Dataset::replay`].
    pub fn held_out_batches(&self, worker: Worker, batch: usize, seed: u64) -> Batches<'_> {
        let Replay { rows, factor } = self.replay();
        let sample = Sample { rows: self.train_rows(), count: rows, seed: !seed };
        let later = self.train_rows()..self.train_rows() + self.held_out_rows();
        let shuffle = Shuffle { order: Order::Shuffle, seed, epoch: u64::MAX - 1 };
        self.batches(Subset::Mixed { sample, factor, later }, Some(shuffle), worker, batch)
    }

    /// The test rows that are learnt last.
    pub fn held_out_rows(&self) -> u64 {
        if self.holds_out() { self.test_rows() } else { 0 }
    }

    /// As many rows as are held out. The more the two parts' labels differ, the more these count, up
    /// to what all training rows do in the whole file.
    pub fn replay(&self) -> Replay {
        let rows = self.held_out_rows().min(self.train_rows());
        let rate = |[negative, positive]: [f64; 2]| positive / (negative + positive);
        let earlier = rate(self.train_weight());
        let shift = (rate(self.held_out_weight()) - earlier).abs();
        let needed = shift / (TOLERATED_SHIFT * earlier.min(1.0 - earlier)) - 1.0;
        let whole = self.train_rows() as f64 / rows.max(1) as f64;
        // Rounded, since the sums behind it depend in their last bits on the number of workers.
        Replay { rows, factor: needed.min(whole).max(1.0).round() as f32 }
    }

    pub(crate) fn in_order(&self, rows: Range<u64>) -> Batches<'_> {
        self.batches(Subset::All(rows), None, Worker::ALONE, 1024)
    }

    fn batches(
        &self,
        rows: Subset,
        shuffle: Option<Shuffle>,
        worker: Worker,
        batch: usize,
    ) -> Batches<'_> {
        Batches::new(self.source(), BatchBuilder::new(self.columns()), rows, shuffle, worker, batch)
    }
}
