//! The factorization machine: every field's linear term, plus the dot product of every pair of
//! fields' vectors. With vectors of length 0 it is logistic regression.

use std::ops::Range;

use rayon::prelude::*;

use super::TILE;
use super::fields::{Batch, RowGradients};
use super::groups::Groups;
use super::matrix::Matrix;
use super::simd::{self, vectorized};

#[derive(Default)]
pub struct Fm {
    /// The sum of each example's vectors.
    sums: Matrix,
}

impl Fm {
    /// Adds the terms to `logits`.
    pub fn forward(&mut self, batch: &Batch<'_>, logits: &mut [f32]) {
        // Without a column there would be no tiles.
        self.sums.reshape(batch.examples, batch.dim.max(1));
        self.sums.par_tiles_mut().zip(logits.par_chunks_mut(TILE)).for_each(
            |((examples, sums), logits)| {
                vectorized!(dim = batch.dim, {
                    let outputs = sums.chunks_exact_mut(dim.max(1)).zip(logits);
                    for (example, (sum, logit)) in examples.zip(outputs) {
                        *logit += terms(batch, batch.example(example), &mut sum[..dim]);
                    }
                })
            },
        );
    }

    /// Starts the way back from the latest logits to the rows.
    pub fn backward<'a, 'b>(
        &'a self,
        batch: &'a Batch<'a>,
        logit_gradients: &'a [f32],
        gradients: &'a mut RowGradients<'b>,
    ) -> Backward<'a, 'b> {
        Backward { sums: &self.sums, batch, logit_gradients, gradients }
    }
}

/// Adds to each row's gradient: 1 for its linear term, and the sum of the example's other vectors
/// for its vector, both times the gradient of the logit. It takes the perceptron's gradients along,
/// so that each row is visited once. Any two fields may share a row, so it runs on one thread.
pub struct Backward<'a, 'b> {
    sums: &'a Matrix,
    pub batch: &'a Batch<'a>,
    logit_gradients: &'a [f32],
    gradients: &'a mut RowGradients<'b>,
}

impl Backward<'_, '_> {
    /// Some fields of some examples. `more` has a vector for each, example by example, or is empty.
    pub fn by_example(&mut self, examples: Range<usize>, fields: &[usize], more: &[f32]) {
        let Self { sums, batch, logit_gradients, ref mut gradients } = *self;
        vectorized!(dim = batch.dim, {
            let mut more = more.chunks_exact(dim.max(1));
            for example in examples {
                let (sum, scale) = (&sums.row(example)[..dim], logit_gradients[example]);
                let rows = batch.example(example);
                for &field in fields {
                    let own = &batch.row(rows[field], dim)[1..];
                    let gradient = gradients.row(rows[field], dim);
                    gradient[0] += scale;
                    let gradient = &mut gradient[1..];
                    match more.next() {
                        Some(more) => simd::update(
                            gradient,
                            [sum, own, more],
                            |gradient, [sum, own, more]| gradient + (more + scale * (sum - own)),
                        ),
                        None => simd::update(gradient, [sum, own], |gradient, [sum, own]| {
                            gradient + scale * (sum - own)
                        }),
                    }
                }
            }
        })
    }

    /// One field of all examples. `more` has a vector for each group, and is used up.
    pub fn by_group(&mut self, groups: &Groups, more: &mut [f32]) {
        let Self { sums, batch, logit_gradients, ref mut gradients } = *self;
        let mut scales = vec![0.0; groups.rows.len()];
        vectorized!(dim = batch.dim, {
            let examples = sums.values().chunks_exact(dim).zip(logit_gradients);
            for (&group, (sum, &scale)) in groups.of_example.iter().zip(examples) {
                scales[group as usize] += scale;
                simd::add_scaled(&mut more[group as usize * dim..][..dim], scale, sum);
            }
            for (&row, (more, &scale)) in
                groups.rows.iter().zip(more.chunks_exact(dim).zip(&scales))
            {
                let (gradient, own) = (gradients.row(row, dim), &batch.row(row, dim)[1..]);
                gradient[0] += scale;
                simd::update(&mut gradient[1..], [own, more], |gradient, [own, more]| {
                    gradient + (more - scale * own)
                });
            }
        })
    }
}

/// One example's terms. Leaves the sum of its vectors in `sum`.
#[inline(always)]
fn terms(batch: &Batch<'_>, rows: &[u32], sum: &mut [f32]) -> f32 {
    // The widest pieces that fit come first, so that the running sums live in registers.
    let (mut done, mut terms) = (0, 0.0);
    loop {
        let rest = &mut sum[done..];
        let (length, piece) = match rest.len() {
            16.. => (16, piece::<16>(batch, rows, done, rest)),
            4.. => (4, piece::<4>(batch, rows, done, rest)),
            1.. => (1, piece::<1>(batch, rows, done, rest)),
            0 => (0, piece::<0>(batch, rows, done, rest)),
        };
        done += length;
        terms += piece;
        if done == sum.len() {
            return terms;
        }
    }
}

/// The pairwise term over `N` values of the vectors from `start`, whose sums it leaves at the start
/// of `sums`. The first piece brings the linear terms along.
#[inline(always)]
fn piece<const N: usize>(batch: &Batch<'_>, rows: &[u32], start: usize, sums: &mut [f32]) -> f32 {
    // Each vector meets the sum of those before it. Unlike the usual "square of the sum minus the
    // sum of squares", this takes no difference of large numbers.
    let (mut sum, mut pairs, mut linear, dim) = ([0.0; N], [0.0; N], 0.0, start + sums.len());
    for &number in rows {
        let row = batch.row(number, dim);
        let values = &row[1 + start..][..N];
        linear += row[0];
        for lane in 0..N {
            pairs[lane] += sum[lane] * values[lane];
            sum[lane] += values[lane];
        }
    }
    sums[..N].copy_from_slice(&sum);
    simd::total(pairs) + if start == 0 { linear } else { 0.0 }
}
