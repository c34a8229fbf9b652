//! Decides, from the validation rows alone, which weights are best, when the rates fall, and when
//! training stops. It does no I/O.

use serde::{Deserialize, Serialize};

/// A check is a plateau unless the logloss has fallen by this share of the best so far.
const LEAST_GAIN: f64 = 0.001;
/// What each plateau divides the rates by.
const CUT: f64 = 10.0;
const MAX_PLATEAUS: u32 = 3;
const MAX_PLATEAUS_IN_A_ROW: u32 = 2;

/// The scores of the validation rows at one step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Check {
    pub step: u64,
    /// The epochs so far, with a fraction if it was within one.
    pub epoch: f64,
    pub auc: Option<f64>,
    pub logloss: f64,
    /// The share of the learning rates that led to it.
    pub rate: f64,
}

/// After any check, the job has the best weights: it keeps these, or goes back to those.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Search {
    /// Those taken, also the ones that were undone.
    pub steps: u64,
    /// The last step after which all that was due has been done.
    pub checked: u64,
    pub checks: Vec<Check>,
    pub best: Option<Check>,
    /// The checks that gained too little, and how many of the latest did.
    plateaus: u32,
    plateaus_in_a_row: u32,
}

impl Search {
    /// The share of the learning rates for the next steps.
    pub fn rate(&self) -> f64 {
        (0..self.plateaus).fold(1.0, |rate, _| rate / CUT)
    }

    pub fn has_converged(&self) -> bool {
        self.plateaus >= MAX_PLATEAUS || self.plateaus_in_a_row >= MAX_PLATEAUS_IN_A_ROW
    }

    /// Returns whether these weights are the best so far.
    pub fn judge(&mut self, check: Check) -> bool {
        let gain = self.best.map_or(f64::INFINITY, |best| 1.0 - check.logloss / best.logloss);
        if gain > LEAST_GAIN {
            self.plateaus_in_a_row = 0;
        } else {
            self.plateaus += 1;
            self.plateaus_in_a_row += 1;
        }
        if gain > 0.0 {
            self.best = Some(check);
        }
        self.checks.push(check);
        gain > 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rate of each check until the search ends, and the step of the best.
    fn follow(losses: &[f64]) -> (Vec<f64>, u64) {
        let mut search = Search::default();
        for (step, &logloss) in (1..).zip(losses) {
            if !search.has_converged() {
                search.judge(Check { step, epoch: 0.0, auc: None, logloss, rate: search.rate() });
            }
        }
        (search.checks.iter().map(|check| check.rate).collect(), search.best.unwrap().step)
    }

    #[test]
    fn each_plateau_cuts_the_rates_and_two_in_a_row_or_three_in_all_end_it() {
        assert_eq!(follow(&[0.5, 0.6, 0.55, 0.1]), (vec![1.0, 1.0, 0.1], 1));
        assert_eq!(follow(&[0.5, 0.4999, 0.4998, 0.1]), (vec![1.0, 1.0, 0.1], 3));
        let rates = vec![1.0, 1.0, 0.1, 0.1, 0.01, 0.01];
        assert_eq!(follow(&[0.5, 0.6, 0.4, 0.5, 0.3, 0.4, 0.1]), (rates, 5));
        assert_eq!(follow(&[0.0, 0.0, 0.0, 0.0]), (vec![1.0, 1.0, 0.1], 1));
    }
}
