//! The coefficients of a weighted mean.

/// Each weight's share of the total, or all zeros if the total is 0.
///
/// Every route scales gradients by exactly these numbers, which is why routes agree bit for bit.
/// A lone rank's share is exactly 1, so it gets the result of plain single-process training.
pub fn shares(weights: &[f64]) -> Vec<f32> {
    let total: f64 = weights.iter().sum();
    weights.iter().map(|&weight| if total > 0.0 { (weight / total) as f32 } else { 0.0 }).collect()
}
