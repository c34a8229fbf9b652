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
