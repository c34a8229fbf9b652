//! How good a set of predictions is. Labels are 0 or 1, one for each logit.

/// The exact area under the ROC curve: the share of (positive, negative) pairs that the logits put
/// in the right order, with a tie counting half. `None` if a class is absent, and NaN if a logit is.
///
/// # Panics
/// If the slices differ in length.
pub fn auc(logits: &[f32], labels: &[f32]) -> Option<f64> {
    assert_eq!(logits.len(), labels.len(), "each logit needs one label");
    let sorted_class = |positive: bool| {
        let rows = logits.iter().zip(labels).filter(|&(_, &label)| (label > 0.5) == positive);
        let mut class: Vec<f32> = rows.map(|(&logit, _)| logit).collect();
        class.sort_unstable_by(f32::total_cmp);
        class
    };
    let (positives, negatives) = (sorted_class(true), sorted_class(false));
    if positives.is_empty() || negatives.is_empty() {
        return None;
    }
    if logits.iter().any(|logit| logit.is_nan()) {
        return Some(f64::NAN);
    }
    // Counted in half pairs and integers, so that the order of the rows cannot matter.
    let (mut below, mut not_above, mut half_pairs) = (0, 0, 0u128);
    for &positive in &positives {
        below += negatives[below..].iter().take_while(|&&other| other < positive).count();
        not_above += negatives[not_above..].iter().take_while(|&&other| other <= positive).count();
        half_pairs += (below + not_above) as u128;
    }
    Some(half_pairs as f64 / (2.0 * positives.len() as f64 * negatives.len() as f64))
}

/// The mean binary cross-entropy in nats, finite for every finite logit. `None` without rows.
///
/// # Panics
/// If the slices differ in length.
pub fn logloss(logits: &[f32], labels: &[f32]) -> Option<f64> {
    assert_eq!(logits.len(), labels.len(), "each logit needs one label");
    let losses = logits.iter().zip(labels).map(|(&logit, &label)| {
        let wrong_by = f64::from(if label > 0.5 { -logit } else { logit });
        wrong_by.max(0.0) + (-wrong_by.abs()).exp().ln_1p()
    });
    (!logits.is_empty()).then(|| losses.sum::<f64>() / logits.len() as f64)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn both_match_scikit_learn() {
        let logits = [0.5, -1.25, 2.0, 0.5, -0.75, 0.0, 3.5, -2.0, 0.5, -0.0];
        let labels = [1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 1.0];
        assert_eq!(auc(&logits, &labels), Some(0.62));
        assert!((logloss(&logits, &labels).unwrap() - 0.8480931841479048).abs() < 1e-14);
    }

    #[test]
    fn logloss_survives_confident_logits() {
        assert_eq!(logloss(&[1000.0, -3000.0], &[0.0, 1.0]), Some(2000.0));
        assert_eq!(logloss(&[f32::INFINITY, -3000.0], &[1.0, 0.0]), Some(0.0));
    }

    #[test]
    fn undefined_results_are_not_numbers() {
        assert_eq!(auc(&[0.1, 0.2], &[1.0, 1.0]), None);
        assert_eq!(logloss(&[], &[]), None);
        assert!(auc(&[f32::NAN, 0.2], &[1.0, 0.0]).unwrap().is_nan());
        assert!(logloss(&[f32::NAN, 0.2], &[1.0, 0.0]).unwrap().is_nan());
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
