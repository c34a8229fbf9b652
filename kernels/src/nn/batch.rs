//! A batch in which every example has one embedding row for each field.

use std::ops::Range;

use crate::simd::{add, add_scaled, assign, dispatch, dispatch_dim};

/// The examples, as numbers of rows. A row is a linear term, and then a vector.
pub struct Batch<'a> {
    pub examples: usize,
    pub fields: usize,
    /// The leading fields that are not bags: only their rows can occur more than once.
    pub single_fields: usize,
    /// The length of a vector, which may be 0.
    pub dim: usize,
    /// Each example's row numbers, by field.
    pub index: &'a [u32],
    /// The rows that came from the table.
    pub rows: &'a [f32],
    /// One row for each bag. They are numbered after `rows`.
    pub pooled: &'a [f32],
}

/// The gradients of a [`Batch`]'s rows, under the same numbers.
pub struct RowGradients<'a> {
    pub rows: &'a mut [f32],
    pub pooled: &'a mut [f32],
}

impl Batch<'_> {
    /// Copies the vectors of some fields of some examples to `out`, example by example.
    pub fn gather(&self, examples: Range<usize>, fields: &[usize], out: &mut [f32]) {
        dispatch_dim!(self.dim, move |dim| {
            let mut vectors = out.chunks_exact_mut(dim);
            for example in examples {
                let rows = self.example(example);
                for (&field, vector) in fields.iter().zip(&mut vectors) {
                    assign(vector, &self.row(rows[field], dim)[1..]);
                }
            }
        });
    }

    /// The sum of one example's linear terms.
    pub fn linear_terms(&self, example: usize) -> f32 {
        self.example(example).iter().map(|&row| self.row(row, self.dim)[0]).sum()
    }

    /// Adds the gradients of all examples' vectors, field by field, to those of their rows.
    pub fn scatter(&self, vectors: &[f32], gradients: &mut RowGradients<'_>) {
        dispatch_dim!(self.dim, move |dim| {
            for (&row, vector) in self.index.iter().zip(vectors.chunks_exact(dim)) {
                add(&mut gradients.row(row, dim)[1..], vector);
            }
        });
    }

    /// The row numbers of one example, by field.
    #[inline(always)]
    pub(super) fn example(&self, example: usize) -> &[u32] {
        &self.index[example * self.fields..][..self.fields]
    }

    /// `dim` is the batch's own, passed in so that it can be a constant.
    #[inline(always)]
    pub(super) fn row(&self, number: u32, dim: usize) -> &[f32] {
        let width = dim + 1;
        let start = number as usize * width;
        match start.checked_sub(self.rows.len()) {
            None => &self.rows[start..][..width],
            Some(start) => &self.pooled[start..][..width],
        }
    }
}

impl RowGradients<'_> {
    /// The gradient of [`Batch::row`].
    #[inline(always)]
    pub(super) fn row(&mut self, number: u32, dim: usize) -> &mut [f32] {
        let width = dim + 1;
        let start = number as usize * width;
        match start.checked_sub(self.rows.len()) {
            None => &mut self.rows[start..][..width],
            Some(start) => &mut self.pooled[start..][..width],
        }
    }
}

/// Sets row `b` of `out` to the mean of the rows `index[offsets[b]..offsets[b + 1]]`. It scales each
/// term, and so rounds otherwise than [`Pooling::Mean`](crate::Pooling), which divides the sum.
pub fn average_bags(rows: &[f32], width: usize, index: &[u32], offsets: &[usize], out: &mut [f32]) {
    out.fill(0.0);
    dispatch!(move |_| {
        for (mean, bag) in out.chunks_exact_mut(width).zip(offsets.windows(2)) {
            let share = 1.0 / (bag[1] - bag[0]) as f32;
            for &row in &index[bag[0]..bag[1]] {
                add_scaled(mean, &rows[row as usize * width..][..width], share);
            }
        }
    });
}
