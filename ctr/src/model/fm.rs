//! The factorization machine: every field's linear term, plus the dot product of every pair of
//! fields' vectors. With vectors of length 0 it is logistic regression.

use rayon::prelude::*;

use super::TILE;
use super::fields::{Batch, RowGradients};
use super::matrix::Matrix;
use super::simd::{self, vectorized};

#[derive(Default)]
pub struct Fm {
    /// The sum of each example's rows.
    sums: Matrix,
}

impl Fm {
    /// Adds the terms to `logits`.
    pub fn forward(&mut self, batch: &Batch<'_>, logits: &mut [f32]) {
        let width = batch.dim + 1;
        self.sums.reshape(batch.examples, width);
        self.sums.par_tiles_mut().zip(logits.par_chunks_mut(TILE)).for_each(
            |((examples, sums), logits)| {
                vectorized!(dim = batch.dim, {
                    let outputs = sums.chunks_exact_mut(dim + 1).zip(logits);
                    for (example, (sum, logit)) in examples.zip(outputs) {
                        *logit += terms(batch, batch.example(example), sum);
                    }
                })
            },
        );
    }

    /// Adds to each row's gradient: 1 for its linear term, and the sum of the example's other
    /// vectors for its vector, both times the gradient of the logit.
    pub fn backward(
        &self,
        batch: &Batch<'_>,
        logit_gradients: &[f32],
        gradients: &mut RowGradients<'_>,
    ) {
        vectorized!(dim = batch.dim, {
            for (example, &scale) in logit_gradients.iter().enumerate() {
                let sum = &self.sums.row(example)[1..][..dim];
                for &number in batch.example(example) {
                    let (gradient, own) =
                        (gradients.row(number, dim), &batch.row(number, dim)[1..]);
                    gradient[0] += scale;
                    simd::update(&mut gradient[1..], [sum, own], |gradient, [sum, own]| {
                        gradient + scale * (sum - own)
                    });
                }
            }
        })
    }
}

/// One example's terms. Leaves the sum of its rows in `sum`.
#[inline(always)]
fn terms(batch: &Batch<'_>, rows: &[u32], sum: &mut [f32]) -> f32 {
    // The widest pieces that fit come first, so that the running sums live in registers.
    let (mut column, mut pairs, dim) = (1, 0.0, sum.len() - 1);
    while column < sum.len() {
        let rest = &mut sum[column..];
        let (length, piece) = match rest.len() {
            16.. => (16, pairwise::<16>(batch, rows, column, rest)),
            4.. => (4, pairwise::<4>(batch, rows, column, rest)),
            _ => (1, pairwise::<1>(batch, rows, column, rest)),
        };
        column += length;
        pairs += piece;
    }
    let mut linear = 0.0;
    for &number in rows {
        linear += batch.row(number, dim)[0];
    }
    sum[0] = linear;
    linear + pairs
}

/// The pairwise term over `N` columns from `column`, whose sums it leaves at the start of `sums`.
#[inline(always)]
fn pairwise<const N: usize>(
    batch: &Batch<'_>,
    rows: &[u32],
    column: usize,
    sums: &mut [f32],
) -> f32 {
    // Each vector meets the sum of those before it. Unlike the usual "square of the sum minus the
    // sum of squares", this takes no difference of large numbers.
    let (mut sum, mut pairs, dim) = ([0.0; N], [0.0; N], column + sums.len() - 1);
    for &number in rows {
        let values = &batch.row(number, dim)[column..][..N];
        for lane in 0..N {
            pairs[lane] += sum[lane] * values[lane];
            sum[lane] += values[lane];
        }
    }
    sums[..N].copy_from_slice(&sum);
    pairs.iter().sum()
}
