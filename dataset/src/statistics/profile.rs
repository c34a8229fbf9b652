//! How many distinct ids a table has.

use std::collections::BTreeSet;

use crate::dataset::Dataset;
use crate::error::DataError;

/// Counts are exact below this, and have a standard error of 1.6% above.
const SKETCH_IDS: usize = 4096;

/// The smallest ids seen. Ids are uniform hashes, so the largest of these tells how many there are.
#[derive(Clone, Default)]
struct Sketch(BTreeSet<u64>);

impl Sketch {
    fn add(&mut self, id: u64) {
        let is_full = self.0.len() == SKETCH_IDS;
        let is_small = !is_full || Some(&id) < self.0.last();
        if is_small && self.0.insert(id) && is_full {
            self.0.pop_last();
        }
    }

    fn count(&self) -> u64 {
        match self.0.last() {
            Some(&largest) if self.0.len() == SKETCH_IDS => {
                ((SKETCH_IDS - 1) as f64 * u64::MAX as f64 / largest as f64) as u64
            }
            _ => self.0.len() as u64,
        }
    }
}

/// What one pass over all rows has found.
pub struct Profile {
    /// For each field, among the rows that are learnt, which include those held out.
    pub distinct: Vec<u64>,
    /// The same over all fields: the rows that the table will have.
    pub ids: u64,
    /// The mean number of ids in a training row.
    pub ids_per_row: f64,
    /// The weight of the negative test rows, and of the positive.
    pub test_weight: [f64; 2],
}

impl Dataset {
    /// Reads all rows once more, in bounded memory.
    pub fn profile(&self) -> Result<Profile, DataError> {
        let singles = self.columns().single_fields();
        let fields = self.fields().len();
        let mut sketches = vec![Sketch::default(); fields];
        let mut ids = 0;
        let learnt = self.train_rows() + if self.holds_out() { self.test_rows() } else { 0 };
        for batch in self.in_order(0..learnt) {
            let batch = batch?;
            let (single_ids, members) = batch.ids.split_at(batch.labels.len() * singles);
            for (&id, field) in single_ids.iter().zip((0..singles).cycle()) {
                sketches[field].add(id);
            }
            for (bag, field) in batch.bag_offsets.windows(2).zip((singles..fields).cycle()) {
                for &id in &members[bag[0]..bag[1]] {
                    sketches[field].add(id);
                }
            }
            ids += batch.ids.len();
        }
        let mut test_weight = [0.0; 2];
        for batch in self.in_order(self.test_range()) {
            let batch = batch?;
            for (&label, weight) in batch.labels.iter().zip(batch.weights) {
                test_weight[label as usize] += f64::from(weight);
            }
        }
        let mut all = Sketch::default();
        for &id in sketches.iter().flat_map(|sketch| &sketch.0) {
            all.add(id);
        }
        let distinct = sketches.iter().map(Sketch::count).collect();
        let ids_per_row = ids as f64 / learnt as f64;
        Ok(Profile { distinct, ids: all.count(), ids_per_row, test_weight })
    }
}
