//! The steps of a run, and how far it has come. docs/training.md has the rules.

use std::ops::Range;

use rowferry_dataset::{Dataset, Order};
use serde::{Deserialize, Serialize};

use super::evaluation::Outcome;
use super::search::Search;

/// What `--epochs auto` is at most.
const MAX_EPOCHS: u64 = 100;
/// Fewer would decide by chance, and more decide no better.
const VALID_ROWS: Range<u64> = 10..100_000;
/// A log is validated once for about so many rows, from its second epoch on.
const ROWS_PER_CHECK: u64 = 250_000;
const MAX_CHECKS_PER_EPOCH: u64 = 16;

/// How many of the training rows a new run validates on.
pub(super) fn rows_to_set_aside(
    data: &Dataset,
    batch: u64,
    order: Order,
    epochs: Option<u64>,
) -> u64 {
    let rows = VALID_ROWS.end.min(data.train_rows() / 10);
    // In a shuffled epoch, it makes no difference if some random rows come last. That lets a run of
    // one epoch be resumed with more.
    let must_keep_order = epochs == Some(1) && order == Order::File;
    if data.given_valid_rows() > 0 || rows < VALID_ROWS.start || must_keep_order {
        return 0;
    }
    // Where it matters little, each epoch gets whole batches.
    let rest = (data.train_rows() - rows) % batch;
    if rows >= batch { rows + rest } else { rows }
}

/// What the data and the flags fix.
#[derive(Clone, Copy, Debug)]
pub(super) struct Course {
    pub steps_per_epoch: u64,
    pub max_epochs: u64,
    is_auto: bool,
    checks_per_epoch: u64,
    /// One epoch with no `--valid`. Nothing is chosen, so it goes straight on to the rows set aside.
    pub is_plain_pass: bool,
    /// These two are of the last passes.
    pub set_aside_steps: u64,
    held_out_steps: u64,
}

impl Course {
    pub fn new(data: &Dataset, batch: u64, epochs: Option<u64>, learns_held_out: bool) -> Course {
        let validates = data.valid_rows() > 0;
        let can_gain = validates && !data.train_weight().contains(&0.0);
        let max_epochs = epochs.unwrap_or(if can_gain { MAX_EPOCHS } else { 1 });
        let steps_per_epoch = data.epoch_rows().div_ceil(batch).max(1);
        let checks = (data.epoch_rows() / ROWS_PER_CHECK).min(MAX_CHECKS_PER_EPOCH);
        let held_out = if learns_held_out && data.holds_out() { data.test_rows() } else { 0 };
        Course {
            steps_per_epoch,
            max_epochs,
            is_auto: epochs.is_none(),
            checks_per_epoch: if validates { checks.clamp(1, steps_per_epoch) } else { 1 },
            is_plain_pass: max_epochs == 1 && data.given_valid_rows() == 0,
            set_aside_steps: (data.train_rows() - data.epoch_rows()).div_ceil(batch),
            held_out_steps: if held_out > 0 {
                (held_out + data.replay().rows).div_ceil(batch)
            } else {
                0
            },
        }
    }

    pub fn max_steps(&self) -> u64 {
        self.steps_per_epoch.saturating_mul(self.max_epochs)
    }

    pub fn has_ended(&self, search: &Search) -> bool {
        // Validation rows with no weight give no check.
        let is_blind = self.is_auto && search.checked > 0 && search.checks.is_empty();
        search.has_converged() || is_blind || search.steps >= self.max_steps()
    }

    /// The step of the first check after `step`. None is within the first epoch, whose rows are all new.
    pub fn next_check(&self, step: u64) -> u64 {
        let start = step - step % self.steps_per_epoch;
        let checks = if start == 0 { 1 } else { self.checks_per_epoch };
        let mut steps = (1..=checks).map(|check| start + check * self.steps_per_epoch / checks);
        steps.find(|&check| check > step).expect("an epoch ends with a check")
    }

    /// The steps that learn the rows set aside, and then those that learn the held-out rows.
    pub fn last_passes(&self, search: &Search) -> [Range<u64>; 2] {
        let middle = search.steps + self.set_aside_steps;
        [search.steps..middle, middle..middle + self.held_out_steps]
    }
}

/// Checkpoints keep this as JSON, so names and forms are part of their format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The steps of the search and of the last passes.
    pub step: u64,
    pub search: Search,
    /// How many training rows the epochs leave out.
    pub set_aside: u64,
    /// False for a run that the first release began.
    pub learns_held_out: bool,
    /// Once the test rows have been scored, which cannot be repeated after they are learnt.
    pub outcome: Option<Outcome>,
    pub is_finished: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_big_log_is_checked_within_each_epoch_but_the_first() {
        let course = Course {
            steps_per_epoch: 10,
            max_epochs: 3,
            is_auto: false,
            checks_per_epoch: 4,
            is_plain_pass: false,
            set_aside_steps: 0,
            held_out_steps: 0,
        };
        let checks = std::iter::successors(Some(0), |&step| Some(course.next_check(step)));
        assert_eq!(Vec::from_iter(checks.take(8)), [0, 10, 12, 15, 17, 20, 22, 25]);
    }
}
