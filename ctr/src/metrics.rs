//! How good a set of predictions is, in memory that does not grow with their number.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Beyond this many rows, logits are rounded for the AUC, so that equal ones can be merged.
const EXACT_ROWS: u64 = 100_000;
const STEPS_PER_LOGIT: f64 = 4096.0;
const LARGEST_LOGIT: f64 = 32.0;
const CALIBRATION_BINS: f64 = 10.0;
const ROC_SEGMENTS: f64 = 400.0;

/// A logit, and the weight of the negative and of the positive rows that have it.
type Point = [f64; 3];

/// The predictions so far.
#[derive(Default)]
pub struct Accumulator {
    rows: u64,
    /// Weighted sums. The loss is NaN once a logit was not finite.
    loss: f64,
    predicted: f64,
    points: Vec<Point>,
    points_after_merging: usize,
}

/// Each is absent where the rows do not define it. docs/models.md says what they mean.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scores {
    pub auc: Option<f64>,
    pub logloss: Option<f64>,
    pub constant_logloss: Option<f64>,
    pub predicted_over_actual: Option<f64>,
    pub positive_rate: Option<f64>,
    pub test_rows: u64,
}

impl Scores {
    /// Says so if the model does no better than a guess, in ranking or in its probabilities.
    pub(crate) fn verdict(&self) -> Option<String> {
        let (auc, rate, rows) = (self.auc?, self.positive_rate?, self.test_rows as f64);
        let (logloss, constant) = (self.logloss?, self.constant_logloss?);
        // Of the AUC of random scores.
        let standard_error = ((rows + 1.0) / (12.0 * rate * (1.0 - rate))).sqrt() / rows;
        if auc < 0.5 + 2.0 * standard_error {
            return Some(format!(
                "This model is no better than a guess: on these {rows} test rows, random scores \
                 could reach its AUC of {auc:.3} as well."
            ));
        }
        (logloss >= constant).then(|| {
            format!(
                "This model ranks the test rows, but its probabilities are no better than a guess: \
                 its logloss is {logloss:.4}, and always predicting their rate has {constant:.4}."
            )
        })
    }
}

/// The click probability that a logit stands for.
pub fn probability(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

/// The unweighted AUC.
pub fn auc(logits: &[f32], labels: &[f32]) -> Option<f64> {
    let mut accumulator = Accumulator::default();
    accumulator.add(logits, labels, &vec![1.0; labels.len()]);
    accumulator.finish().scores().auc
}

impl Accumulator {
    /// Labels are 0 or 1.
    pub fn add(&mut self, logits: &[f32], labels: &[f32], weights: &[f32]) {
        for ((&logit, &label), &weight) in logits.iter().zip(labels).zip(weights) {
            let logit = f64::from(logit);
            let label = f64::from(label);
            let weight = f64::from(weight);
            self.loss += weight * (logit.max(0.0) - logit * label + (-logit.abs()).exp().ln_1p());
            self.predicted += weight * probability(logit);
            self.points.push([logit, weight * (1.0 - label), weight * label]);
        }
        self.rows += logits.len() as u64;
        self.merge_if_due();
    }

    /// For [`Accumulator::add_state`] on another rank.
    pub fn into_state(mut self) -> Vec<f64> {
        self.merge();
        self.points.push([self.rows as f64, self.loss, self.predicted]);
        self.points.into_flattened()
    }

    /// Adds another rank's predictions.
    pub fn add_state(&mut self, state: &[f64]) {
        if let [points @ .., [rows, loss, predicted]] = state.as_chunks().0 {
            self.rows += *rows as u64;
            self.loss += loss;
            self.predicted += predicted;
            self.points.extend(points);
            self.merge_if_due();
        }
    }

    fn merge_if_due(&mut self) {
        if self.points.len() > (EXACT_ROWS as usize).max(2 * self.points_after_merging) {
            self.merge();
        }
    }

    fn merge(&mut self) {
        if self.rows > EXACT_ROWS {
            for [logit, ..] in &mut self.points {
                let steps = logit.clamp(-LARGEST_LOGIT, LARGEST_LOGIT) * STEPS_PER_LOGIT;
                *logit = steps.round() / STEPS_PER_LOGIT;
            }
        }
        self.points.sort_unstable_by(|a, b| a[0].total_cmp(&b[0]));
        self.points.dedup_by(|later, first| {
            let is_tie = later[0] == first[0];
            if is_tie {
                first[1] += later[1];
                first[2] += later[2];
            }
            is_tie
        });
        self.points_after_merging = self.points.len();
    }

    pub fn finish(mut self) -> Evaluation {
        self.merge();
        let weight = [1, 2].map(|class| self.points.iter().map(|point| point[class]).sum());
        Evaluation { accumulator: self, weight }
    }
}

/// All predictions, from the lowest to the highest.
pub struct Evaluation {
    accumulator: Accumulator,
    /// Of the negative rows, and of the positive.
    pub weight: [f64; 2],
}

impl Evaluation {
    /// Fails unless every logit is finite.
    pub(crate) fn check_finite(self) -> Result<Self> {
        if self.accumulator.loss.is_finite() { Ok(self) } else { Err(Error::Diverged) }
    }

    /// In the AUC, a tie counts half.
    pub fn scores(&self) -> Scores {
        let [negatives, positives] = self.weight;
        let total = negatives + positives;
        let mut below = 0.0;
        let mut ordered_pairs = 0.0;
        for [_, negative, positive] in &self.accumulator.points {
            ordered_pairs += positive * (below + negative / 2.0);
            below += negative;
        }
        let ratio = |dividend: f64, divisor: f64| (divisor > 0.0).then(|| dividend / divisor);
        let entropy = |weight: f64| if weight > 0.0 { weight * (total / weight).ln() } else { 0.0 };
        Scores {
            auc: ratio(ordered_pairs, negatives * positives),
            logloss: ratio(self.accumulator.loss, total),
            constant_logloss: ratio(entropy(negatives) + entropy(positives), total),
            predicted_over_actual: ratio(self.accumulator.predicted, positives),
            positive_rate: ratio(positives, total),
            test_rows: self.accumulator.rows,
        }
    }

    /// Pairs of a false and a true positive rate. There are none if a class is absent.
    pub fn roc(&self) -> Vec<[f64; 2]> {
        if self.weight.contains(&0.0) {
            return Vec::new();
        }
        let mut curve = vec![[0.0; 2]];
        let mut rates = [0.0; 2];
        let mut drawn = 0.0;
        for [_, negative, positive] in self.accumulator.points.iter().rev() {
            rates = [rates[0] + negative / self.weight[0], rates[1] + positive / self.weight[1]];
            if rates[0] + rates[1] - drawn >= 2.0 / ROC_SEGMENTS {
                drawn = rates[0] + rates[1];
                curve.push(rates);
            }
        }
        curve.push([1.0; 2]);
        curve
    }

    /// The mean prediction and the actual rate in each tenth of the rows, by their prediction.
    pub fn calibration(&self) -> Vec<[f64; 2]> {
        let mut bins = [[0.0; 3]; CALIBRATION_BINS as usize];
        let mut below = 0.0;
        for &[logit, negative, positive] in &self.accumulator.points {
            let weight = negative + positive;
            let bin = below / (self.weight[0] + self.weight[1]) * CALIBRATION_BINS;
            let bin = &mut bins[bin.min(CALIBRATION_BINS - 1.0) as usize];
            *bin = [bin[0] + weight, bin[1] + weight * probability(logit), bin[2] + positive];
            below += weight;
        }
        bins.iter()
            .filter(|bin| bin[0] > 0.0)
            .map(|[weight, predicted, actual]| [predicted / weight, actual / weight])
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn evaluate(logits: &[f32], labels: &[f32]) -> Evaluation {
        let mut accumulator = Accumulator::default();
        accumulator.add(logits, labels, &vec![1.0; labels.len()]);
        accumulator.finish()
    }

    #[test]
    fn both_match_scikit_learn() {
        let logits = [0.5, -1.25, 2.0, 0.5, -0.75, 0.0, 3.5, -2.0, 0.5, -0.0];
        let scores =
            evaluate(&logits, &[1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 1.0]).scores();
        assert_eq!((scores.auc, scores.constant_logloss), (Some(0.62), Some(2f64.ln())));
        assert!((scores.logloss.unwrap() - 0.8480931841479048).abs() < 1e-14);
    }

    #[test]
    fn confident_logits_count_and_others_are_noticed() {
        assert_eq!(evaluate(&[1000.0, -3000.0], &[0.0, 1.0]).scores().logloss, Some(2000.0));
        for (bad, label) in [(f32::NAN, 0.0), (f32::INFINITY, 1.0), (f32::NEG_INFINITY, 0.0)] {
            assert!(evaluate(&[bad, 0.2], &[label, 0.0]).check_finite().is_err());
        }
        assert_eq!(
            (auc(&[0.1, 0.2], &[1.0, 1.0]), evaluate(&[], &[]).scores().logloss),
            (None, None)
        );
    }

    #[test]
    fn many_rows_keep_their_auc_in_little_memory_on_any_number_of_ranks() {
        // Positives lie evenly in (-1, 3) and negatives in (-3, 1), so 7 of 8 pairs are in order.
        let scores = [1, 3].map(|ranks| {
            let mut all = Accumulator::default();
            for rank in 0..ranks {
                let mut own = Accumulator::default();
                for row in (rank..300_000).step_by(ranks) {
                    let logit = (row as f32 + 0.5) / 75_000.0;
                    own.add(&[logit - 1.0, logit - 3.0], &[1.0, 0.0], &[1.0; 2]);
                }
                assert!(own.points.capacity() <= 1 << 17);
                all.add_state(&own.into_state());
            }
            all.finish().scores().auc.unwrap()
        });
        assert!(scores[0] == scores[1] && (scores[0] - 0.875).abs() < 1e-7, "{scores:?}");
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn auc_is_the_share_of_ordered_pairs(rows in prop::collection::vec((-4..4i8, any::<bool>()), 0..60)) {
            let class = |wanted: bool| rows.iter().filter(move |row| row.1 == wanted).map(|row| row.0);
            let credits: Vec<f64> = class(true)
                .flat_map(|a| class(false).map(move |b| f64::from((a - b).signum() + 1) / 2.0))
                .collect();
            let expected = (!credits.is_empty()).then(|| credits.iter().sum::<f64>() / credits.len() as f64);
            let (logits, labels): (Vec<f32>, Vec<f32>) =
                rows.iter().map(|&(logit, label)| (f32::from(logit), f32::from(label))).unzip();
            prop_assert_eq!(auc(&logits, &labels), expected);
        }
    }
}
