//! Binary cross-entropy from logits.

/// A smaller error moves no weight, but its products would be subnormal, which is very slow.
const NEGLIGIBLE_ERROR: f32 = 1e-15;

/// Returns the weighted mean loss, and writes its derivative by each logit to `gradients`.
pub fn cross_entropy(
    logits: &[f32],
    labels: &[f32],
    weights: &[f32],
    gradients: &mut [f32],
) -> f32 {
    let is_complete = logits.len() == labels.len() && logits.len() == weights.len();
    assert!(is_complete, "every example has one label and weight");
    let total_weight =
        (weights.iter().copied().map(f64::from).sum::<f64>() as f32).max(f32::MIN_POSITIVE);
    let mut total = 0.0;
    let examples = logits.iter().zip(labels).zip(weights);
    for (((&logit, &label), &weight), gradient) in examples.zip(gradients) {
        let odds = (-logit.abs()).exp(); // of the less likely label, so it cannot overflow
        total += f64::from(weight) * f64::from(logit.max(0.0) - logit * label + odds.ln_1p());
        let probability = if logit >= 0.0 { 1.0 } else { odds } / (1.0 + odds);
        let error = probability - label;
        *gradient =
            if error.abs() < NEGLIGIBLE_ERROR { 0.0 } else { error * weight / total_weight };
    }
    total as f32 / total_weight
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extreme_logits_give_a_finite_loss_and_no_subnormal_gradient() {
        let mut gradients = [f32::NAN; 4];
        let loss = cross_entropy(
            &[-90.0, 200.0, -200.0, 200.0],
            &[0., 0., 1., 1.],
            &[1.0; 4],
            &mut gradients,
        );
        assert_eq!(loss, 100.0);
        assert_eq!(gradients, [0.0, 0.25, -0.25, 0.0]);
    }
}
