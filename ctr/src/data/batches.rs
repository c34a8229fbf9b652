//! Which rows make up each global batch, and which of them are a worker's.
//!
//! A pass puts the rows in a sequence, and a *position* is an index into it. Step `s` is the
//! positions from `s * batch` on, cut into one run for each worker. The sequence is permuted only
//! inside *windows* of consecutive rows, so a worker holds its part of one window at a time.

use std::ops::Range;

use super::error::DataError;
use super::random::Random;
use super::tokens::{Field, FieldKind};

/// The most rows that are shuffled together: 41 MB of ids over all workers, with 39 fields.
/// Changing it changes every batch.
pub const SHUFFLE_WINDOW: u64 = 1 << 17;
/// Unshuffled rows are read ahead only to spread the cost of checking the file for changes.
const READ_AHEAD_WINDOW: u64 = 1 << 12;

/// One worker's place among those that share each global batch.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// This worker, from 0.
    pub rank: usize,
    /// The number of workers.
    pub workers: usize,
}

/// One worker's part of a global batch: `labels.len()` examples, possibly none.
#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    /// The ids of the single fields, example by example, then the members of all bags.
    pub ids: Vec<u64>,
    /// Delimits one bag for each example and multi field, example by example. It starts at 0 and
    /// counts from the first member. No bag is empty.
    pub bag_offsets: Vec<usize>,
    /// 0 or 1 for each example.
    pub labels: Vec<f32>,
    /// How much each example counts: 1 without `--weight`.
    pub weights: Vec<f32>,
}

/// A table that can be read forwards. Each input format is one of these.
pub(super) trait RowSource: Send {
    /// Appends row number `row` to `examples`. Each call names a later row than the one before.
    fn read(&mut self, row: u64, examples: &mut Examples) -> Result<(), DataError>;

    /// Fails if what was read so far may differ from what was counted.
    fn check_unchanged(&self) -> Result<(), DataError> {
        Ok(())
    }
}

/// Encoded rows: a [`Batch`] that can still grow.
pub(super) struct Examples {
    single_fields: usize,
    multi_fields: usize,
    singles: Vec<u64>,
    members: Vec<u64>,
    bag_offsets: Vec<usize>,
    /// Each row's label and weight, together because the rows are gathered at random.
    outcomes: Vec<(f32, f32)>,
}

impl Examples {
    pub(super) fn new(fields: &[Field]) -> Examples {
        let multi_fields = fields.iter().filter(|field| field.kind() == FieldKind::Multi).count();
        Examples::with_shape(fields.len() - multi_fields, multi_fields)
    }

    fn with_shape(single_fields: usize, multi_fields: usize) -> Examples {
        let (singles, members, outcomes) = Default::default();
        Examples { single_fields, multi_fields, singles, members, bag_offsets: vec![0], outcomes }
    }

    pub(super) fn len(&self) -> usize {
        self.outcomes.len()
    }

    pub(super) fn finish_row(&mut self, is_positive: bool, weight: f32) {
        self.outcomes.push((f32::from(is_positive), weight));
    }

    /// Only single fields can be bad, and they come before the bags.
    pub(super) fn drop_unfinished_row(&mut self) {
        self.singles.truncate(self.len() * self.single_fields);
    }

    #[inline]
    pub(super) fn push_singles(&mut self, ids: impl Iterator<Item = u64>) {
        self.singles.extend(ids);
    }

    pub(super) fn push_bag(&mut self, members: impl Iterator<Item = u64>) {
        self.members.extend(members);
        self.bag_offsets.push(self.members.len());
    }

    /// Empties it and makes room for `rows`, exactly: doubling would waste most of a window.
    pub(super) fn reset(&mut self, rows: usize) {
        self.singles.clear();
        self.members.clear();
        self.bag_offsets.truncate(1);
        self.outcomes.clear();
        self.singles.reserve_exact(rows * self.single_fields);
        self.bag_offsets.reserve_exact(rows * self.multi_fields);
        self.outcomes.reserve_exact(rows);
    }

    fn singles_of(&self, example: usize) -> &[u64] {
        &self.singles[example * self.single_fields..][..self.single_fields]
    }

    fn gather(&mut self, from: &Examples, examples: &[u32]) {
        const IDS_PER_CACHE_LINE: usize = 8;
        for group in examples.chunks(32) {
            let group = || group.iter().map(|&example| example as usize);
            // Shuffled rows are not in the cache. Touching many first lets their misses overlap.
            for example in group() {
                let lines = from.singles_of(example).iter().step_by(IDS_PER_CACHE_LINE);
                std::hint::black_box(lines.fold(0, |touched, id| touched ^ id));
            }
            for example in group() {
                self.singles.extend_from_slice(from.singles_of(example));
                for bag in example * self.multi_fields..(example + 1) * self.multi_fields {
                    let members = &from.members[from.bag_offsets[bag]..from.bag_offsets[bag + 1]];
                    self.push_bag(members.iter().copied());
                }
                self.outcomes.push(from.outcomes[example]);
            }
        }
    }

    pub(super) fn into_batch(mut self) -> Batch {
        self.singles.append(&mut self.members);
        let (labels, weights) = self.outcomes.into_iter().unzip();
        Batch { ids: self.singles, bag_offsets: self.bag_offsets, labels, weights }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Order {
    AsStored,
    Shuffled { seed: u64, epoch: u64 },
}

/// The arithmetic of a pass, with no I/O.
struct Schedule {
    rows: u64,
    batch: u64,
    order: Order,
    share: Share,
}

impl Schedule {
    fn steps(&self) -> u64 {
        self.rows.div_ceil(self.batch)
    }

    /// This worker's positions in `step`. In rank order, the workers' runs are the global batch.
    fn own_positions(&self, step: u64) -> Range<u64> {
        let start = step * self.batch;
        let size = self.batch.min(self.rows - start);
        let cut = |rank: usize| start + size * rank as u64 / self.share.workers as u64;
        cut(self.share.rank)..cut(self.share.rank + 1)
    }

    fn own_positions_in(&self, window: Range<u64>) -> impl Iterator<Item = u64> {
        (window.start / self.batch..window.end.div_ceil(self.batch)).flat_map(move |step| {
            let own = self.own_positions(step);
            own.start.max(window.start)..own.end.min(window.end)
        })
    }

    /// The window around `position`, and the row at each of its positions, both from its start.
    fn window_at(&self, position: u64) -> (Range<u64>, Vec<u32>) {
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
    examples: Examples,
    /// For each of this worker's positions in the window, its index in `examples`.
    example_at: Vec<u32>,
}

impl<'a> Batches<'a> {
    pub(super) fn new(
        source: Box<dyn RowSource + 'a>,
        examples: Examples,
        rows: Range<u64>,
        order: Order,
        share: Share,
        batch: usize,
    ) -> Batches<'a> {
        assert!(batch > 0, "a batch needs at least one row");
        assert!(share.rank < share.workers, "{share:?} is not one of the workers");
        Batches {
            source,
            first_row: rows.start,
            schedule: Schedule { rows: rows.end - rows.start, batch: batch as u64, order, share },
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
        let mut batch =
            Examples::with_shape(self.examples.single_fields, self.examples.multi_fields);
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
