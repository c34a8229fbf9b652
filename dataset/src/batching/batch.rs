//! A batch of examples, and the buffer in which one is built.

use crate::columns::Columns;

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
    /// How many examples of the global batch come before these.
    pub first_place: u64,
}

/// A [`Batch`] that can still grow.
#[derive(Default)]
pub(crate) struct BatchBuilder {
    single_fields: usize,
    multi_fields: usize,
    singles: Vec<u64>,
    members: Vec<u64>,
    bag_offsets: Vec<usize>,
    /// Each row's label and weight, together because the rows are gathered at random.
    targets: Vec<(f32, f32)>,
}

impl BatchBuilder {
    pub(crate) fn new(columns: &Columns) -> BatchBuilder {
        BatchBuilder::with_shape(columns.single_fields(), columns.list_fields())
    }

    fn with_shape(single_fields: usize, multi_fields: usize) -> Self {
        Self { single_fields, multi_fields, bag_offsets: vec![0], ..Self::default() }
    }

    pub(super) fn empty_like(&self) -> BatchBuilder {
        BatchBuilder::with_shape(self.single_fields, self.multi_fields)
    }

    #[inline]
    pub(crate) fn finish_row(&mut self, is_positive: bool, weight: f32) {
        self.targets.push((f32::from(is_positive), weight));
    }

    /// Returns them, for the caller to amend.
    #[inline]
    pub(crate) fn push_singles(&mut self, ids: &[u64]) -> &mut [u64] {
        let start = self.singles.len();
        self.singles.extend_from_slice(ids);
        &mut self.singles[start..]
    }

    pub(crate) fn push_bag(&mut self, members: impl Iterator<Item = u64>) {
        self.members.extend(members);
        self.bag_offsets.push(self.members.len());
    }

    /// Empties it and makes room for `rows`, exactly: doubling would waste most of a window.
    pub(crate) fn reset(&mut self, rows: usize) {
        self.singles.clear();
        self.members.clear();
        self.bag_offsets.truncate(1);
        self.targets.clear();
        self.singles.reserve_exact(rows * self.single_fields);
        self.bag_offsets.reserve_exact(rows * self.multi_fields);
        self.targets.reserve_exact(rows);
    }

    pub(super) fn weights(&mut self) -> impl Iterator<Item = &mut f32> {
        self.targets.iter_mut().map(|(_, weight)| weight)
    }

    fn singles_of(&self, example: usize) -> &[u64] {
        &self.singles[example * self.single_fields..][..self.single_fields]
    }

    pub(super) fn gather(&mut self, from: &BatchBuilder, examples: &[u32]) {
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
                self.targets.push(from.targets[example]);
            }
        }
    }

    pub(crate) fn into_batch(mut self) -> Batch {
        self.singles.append(&mut self.members);
        let (labels, weights) = self.targets.into_iter().unzip();
        Batch { ids: self.singles, bag_offsets: self.bag_offsets, labels, weights, first_place: 0 }
    }
}
