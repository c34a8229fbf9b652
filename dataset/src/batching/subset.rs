//! Which rows of a table a pass reads. None of these takes memory for a row.

use std::ops::Range;

use super::random::mix;

/// A random sample of the first `rows`: one from each of `count` runs of about equal length.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub(crate) rows: u64,
    pub(crate) count: u64,
    pub(crate) seed: u64,
}

fn scaled(value: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(value) * u128::from(numerator) / u128::from(denominator)) as u64
}

impl Sample {
    fn chosen(self, run: u64) -> u64 {
        let start = scaled(run, self.rows, self.count);
        let length = scaled(run + 1, self.rows, self.count) - start;
        start + mix(mix(!self.seed) ^ run) % length
    }

    /// The row that has `index` among those that are not chosen.
    fn other(self, index: u64) -> u64 {
        if self.count == 0 {
            return index;
        }
        let others = u128::from(self.rows - self.count);
        let run = ((u128::from(index + 1) * u128::from(self.count) - 1) / others) as u64;
        index + run + u64::from(index + run >= self.chosen(run))
    }
}

/// Rows in ascending order.
#[derive(Clone, Debug)]
pub(crate) enum Subset {
    All(Range<u64>),
    Chosen(Sample),
    Others(Sample),
    /// A sample, whose weights are multiplied by a factor, and then some later rows.
    Mixed {
        sample: Sample,
        factor: f32,
        later: Range<u64>,
    },
}

impl Subset {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Subset::All(rows) => rows.end - rows.start,
            Subset::Chosen(sample) => sample.count,
            Subset::Others(sample) => sample.rows - sample.count,
            Subset::Mixed { sample, later, .. } => sample.count + (later.end - later.start),
        }
    }

    pub(super) fn row(&self, index: u64) -> u64 {
        match self {
            Subset::All(rows) => rows.start + index,
            Subset::Others(sample) => sample.other(index),
            Subset::Mixed { sample, later, .. } if index >= sample.count => {
                later.start + (index - sample.count)
            }
            Subset::Chosen(sample) | Subset::Mixed { sample, .. } => sample.chosen(index),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_and_the_others_are_each_row_once_and_in_order() {
        for rows in 1..60 {
            for count in 0..=rows {
                let sample = Sample { rows, count, seed: rows + count };
                let parts = [Subset::Chosen(sample), Subset::Others(sample)]
                    .map(|part| Vec::from_iter((0..part.len()).map(|index| part.row(index))));
                assert!(parts.iter().all(|part| part.is_sorted()), "{sample:?}");
                let mut all = parts.concat();
                all.sort_unstable();
                assert_eq!(all, Vec::from_iter(0..rows), "{sample:?}");
            }
        }
    }

    #[test]
    fn every_row_is_as_likely_to_be_chosen() {
        let mut times = [0; 40];
        for seed in 0..10_000 {
            let sample = Sample { rows: 40, count: 4, seed };
            (0..4).for_each(|run| times[sample.chosen(run) as usize] += 1);
        }
        assert!(times.iter().all(|times| (880..1120).contains(times)), "{times:?}");
    }
}
