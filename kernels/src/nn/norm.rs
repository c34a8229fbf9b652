//! Batch and layer normalization, and dropout. Matrices are row-major, and have columns.
//!
//! Both kinds first make *normalized* values, with a mean of 0 and a variance of 1: over each column
//! for batch normalization, and over each row for layer normalization.

use crate::simd::{dispatch, dispatch_dim, dot, update};

/// Is added to a variance, as in PyTorch.
pub const NORM_EPS: f64 = 1e-5;

/// Adds each column's weighted sum to `sums`, and that of its squares to `squares`. These are f64,
/// since a variance is the difference of the two.
pub fn add_column_moments(rows: &[f32], weights: &[f32], sums: &mut [f64], squares: &mut [f64]) {
    dispatch!(move |_| {
        for (row, &weight) in rows.chunks_exact(sums.len()).zip(weights) {
            for ((sum, square), &value) in sums.iter_mut().zip(&mut *squares).zip(row) {
                let term = f64::from(weight) * f64::from(value);
                *sum += term;
                *square += term * f64::from(value);
            }
        }
    });
}

/// `normalized = (rows - means) * factors`, column by column.
pub fn normalize_columns(rows: &[f32], means: &[f32], factors: &[f32], normalized: &mut [f32]) {
    dispatch_dim!(means.len(), move |width| {
        for (row, out) in rows.chunks_exact(width).zip(normalized.chunks_exact_mut(width)) {
            update([out], [row, means, factors], |_, [value, mean, factor]| {
                [(value - mean) * factor]
            });
        }
    });
}

/// Normalizes each row, and writes the inverse of its standard deviation to `factors`.
pub fn normalize_rows(rows: &[f32], width: usize, factors: &mut [f32], normalized: &mut [f32]) {
    let ones = &vec![1.0; width];
    dispatch_dim!(width, move |width| {
        let rows = rows.chunks_exact(width).zip(normalized.chunks_exact_mut(width));
        for ((row, out), factor) in rows.zip(factors) {
            let mean = dot(row, ones) / width as f32;
            update([&mut *out], [row], |_, [value]| [value - mean]);
            let inverse = 1.0 / (dot(out, out) / width as f32 + NORM_EPS as f32).sqrt();
            update([out], [], |[value], []| [value * inverse]);
            *factor = inverse;
        }
    });
}

/// `out = relu(normalized * gains + shifts)`, column by column. A NaN stays.
pub fn scale_and_relu(normalized: &[f32], gains: &[f32], shifts: &[f32], out: &mut [f32]) {
    dispatch_dim!(gains.len(), move |width| {
        for (row, out) in normalized.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
            update([out], [row, gains, shifts], |_, [value, gain, shift]| {
                let sum = value * gain + shift;
                [if sum < 0.0 { 0.0 } else { sum }]
            });
        }
    });
}

/// Adds to the gradients of the gains and shifts, given the `deltas` of what they made.
pub fn add_scale_gradients(
    normalized: &[f32],
    deltas: &[f32],
    gains: &mut [f32],
    shifts: &mut [f32],
) {
    dispatch_dim!(gains.len(), move |width| {
        for (row, deltas) in normalized.chunks_exact(width).zip(deltas.chunks_exact(width)) {
            update([&mut *gains, &mut *shifts], [row, deltas], |[gain, shift], [value, delta]| {
                [gain + delta * value, shift + delta]
            });
        }
    });
}

/// Takes `deltas` back through batch normalization:
/// `delta = factor * (delta - share * (shift + normalized * gain))`. Each row has a share, and each
/// column a factor and the gradients of its gain and shift.
pub fn normalize_columns_backward(
    normalized: &[f32],
    shares: &[f32],
    [factors, gains, shifts]: [&[f32]; 3],
    deltas: &mut [f32],
) {
    dispatch_dim!(factors.len(), move |width| {
        let rows = normalized.chunks_exact(width).zip(deltas.chunks_exact_mut(width));
        for ((row, deltas), &share) in rows.zip(shares) {
            update(
                [deltas],
                [row, factors, gains, shifts],
                |[delta], [value, factor, gain, shift]| {
                    [factor * (delta - share * (shift + value * gain))]
                },
            );
        }
    });
}

/// Takes `deltas` back through the `gains` and [`normalize_rows`].
pub fn normalize_rows_backward(
    normalized: &[f32],
    factors: &[f32],
    gains: &[f32],
    deltas: &mut [f32],
) {
    dispatch_dim!(gains.len(), move |width| {
        let rows = normalized.chunks_exact(width).zip(deltas.chunks_exact_mut(width));
        for ((row, deltas), &factor) in rows.zip(factors) {
            let mean = dot(deltas, gains) / width as f32;
            update([&mut *deltas], [gains], |[delta], [gain]| [delta * gain]);
            let slope = dot(deltas, row) / width as f32;
            update([deltas], [row], |[delta], [value]| [factor * (delta - mean - value * slope)]);
        }
    });
}

/// Zeroes the share `rate` of the values, and scales the others to keep the mean. Which ones go
/// depends only on each row's key and the column.
pub fn dropout(rate: f32, keys: &[u32], width: usize, rows: &mut [f32]) {
    let threshold = (f64::from(rate) * f64::from(u32::MAX)) as u32;
    let scale = 1.0 / (1.0 - rate);
    dispatch!(move |_| {
        for (row, &key) in rows.chunks_exact_mut(width).zip(keys) {
            for (column, value) in row.iter_mut().enumerate() {
                let bits = mix32(key.wrapping_add((column as u32).wrapping_mul(0x9e37_79b9)));
                *value *= if bits < threshold { 0.0 } else { scale };
            }
        }
    });
}

/// MurmurHash3's finalizer.
#[inline(always)]
fn mix32(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}
