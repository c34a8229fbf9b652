//! The factorization machine: every field's linear term, plus the dot product of every pair of
//! fields' vectors. With vectors of length 0 it is logistic regression.

use std::ops::Range;

use super::batch::{Batch, RowGradients};
use crate::simd::{add_scaled, dispatch_dim, total, update};

/// Adds the terms of `examples` to their `logits`, and writes the sum of each one's vectors to `sums`.
pub fn fm_forward(batch: &Batch<'_>, examples: Range<usize>, sums: &mut [f32], logits: &mut [f32]) {
    dispatch_dim!(@usual [0, 16, 32, 64], batch.dim, move |dim| {
        for (at, (example, logit)) in examples.zip(logits).enumerate() {
            *logit += terms(batch, batch.example(example), &mut sums[at * dim..][..dim]);
        }
    });
}

/// Adds to each row's gradient: 1 for its linear term, and the sum of the example's other vectors
/// for its vector, both times the gradient of the logit. It takes the perceptron's gradients along,
/// so that each row is visited once. Any two fields may share a row, so it runs on one thread.
pub struct FmBackward<'a> {
    pub batch: &'a Batch<'a>,
    /// Without them, the model has only the linear terms, and `sums` may hold any finite values.
    pub has_pairs: bool,
    /// What [`fm_forward`] left, for all examples.
    pub sums: &'a [f32],
    /// One for each example.
    pub logit_gradients: &'a [f32],
    /// What the gradients are added to.
    pub gradients: RowGradients<'a>,
}

impl FmBackward<'_> {
    /// Some fields of some examples. `mlp` has the perceptron's gradient of each of these vectors,
    /// example by example, or is empty.
    pub fn by_example(&mut self, examples: Range<usize>, fields: &[usize], mlp: &[f32]) {
        let Self { batch, has_pairs, sums, logit_gradients, ref mut gradients } = *self;
        dispatch_dim!(@usual [0, 16, 32, 64], batch.dim, move |dim| {
            let mut mlp = mlp.chunks_exact(dim.max(1));
            for example in examples {
                let sum = &sums[example * dim..][..dim];
                let linear = logit_gradients[example];
                let scale = if has_pairs { linear } else { 0.0 };
                let rows = batch.example(example);
                for &field in fields {
                    let own = &batch.row(rows[field], dim)[1..];
                    let gradient = gradients.row(rows[field], dim);
                    gradient[0] += linear;
                    let vector = [&mut gradient[1..]];
                    match mlp.next() {
                        Some(mlp) => update(vector, [sum, own, mlp], |[g], [sum, own, mlp]| {
                            [g + (mlp + scale * (sum - own))]
                        }),
                        None => {
                            update(vector, [sum, own], |[g], [sum, own]| [g + scale * (sum - own)])
                        }
                    }
                }
            }
        });
    }

    /// One field of all examples, where example `i` has the row `rows[groups[i]]`. `mlp` has the
    /// perceptron's gradient of each of `rows`' vectors, and is used up.
    pub fn by_group(&mut self, rows: &[u32], groups: &[u32], mlp: &mut [f32]) {
        let Self { batch, has_pairs, sums, logit_gradients, ref mut gradients } = *self;
        let mut scales = vec![0.0; rows.len()];
        dispatch_dim!(batch.dim, move |dim| {
            let examples = sums.chunks_exact(dim).zip(logit_gradients);
            for (&group, (sum, &scale)) in groups.iter().zip(examples) {
                scales[group as usize] += scale;
                if has_pairs {
                    add_scaled(&mut mlp[group as usize * dim..][..dim], sum, scale);
                }
            }
            for (&row, (sum, &scale)) in rows.iter().zip(mlp.chunks_exact(dim).zip(&scales)) {
                let own = &batch.row(row, dim)[1..];
                let gradient = gradients.row(row, dim);
                gradient[0] += scale;
                let scale = if has_pairs { scale } else { 0.0 };
                update([&mut gradient[1..]], [own, sum], |[g], [own, sum]| {
                    [g + (sum - scale * own)]
                });
            }
        });
    }
}

/// One example's terms. Leaves the sum of its vectors in `sum`.
#[inline(always)]
fn terms(batch: &Batch<'_>, rows: &[u32], sum: &mut [f32]) -> f32 {
    // The widest pieces that fit come first, so that the running sums live in registers.
    let mut done = 0;
    let mut terms = 0.0;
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
    let mut sum = [0.0; N];
    let mut pairs = [0.0; N];
    let mut linear = 0.0;
    let dim = start + sums.len();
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
    total(pairs) + if start == 0 { linear } else { 0.0 }
}
