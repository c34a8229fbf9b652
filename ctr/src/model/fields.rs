//! Gives every field of every example one row, so that the rest of the model never sees a bag.
//!
//! A bag's row is the mean of its members' rows. These pooled rows are numbered after the input's.

use rayon::prelude::*;

use super::simd::{self, vectorized};
use super::{Input, TILE};

/// The field layout, and the buffers for pooling.
pub struct Fields {
    single: usize,
    multi: usize,
    dim: usize,
    /// Each example's row numbers, bags included. Unused when the input's index already is that.
    index: Vec<u32>,
    pooled: Vec<f32>,
    pooled_gradients: Vec<f32>,
}

/// A batch in which every example has one row for each field.
pub struct Batch<'a> {
    pub examples: usize,
    pub fields: usize,
    /// The leading fields that are not bags: only their rows can occur more than once.
    pub single_fields: usize,
    pub dim: usize,
    index: &'a [u32],
    rows: &'a [f32],
    pooled: &'a [f32],
}

/// The gradients of a [`Batch`]'s rows, under the same numbers.
pub struct RowGradients<'a> {
    rows: &'a mut [f32],
    pooled: &'a mut [f32],
}

impl Fields {
    pub fn new(single: usize, multi: usize, dim: usize) -> Fields {
        Fields { single, multi, dim, index: vec![], pooled: vec![], pooled_gradients: vec![] }
    }

    pub fn row_width(&self) -> usize {
        self.dim + 1
    }

    /// Averages the input's bags.
    pub fn pool<'a>(&'a mut self, input: &Input<'a>) -> Batch<'a> {
        assert_eq!(input.rows.len() % self.row_width(), 0, "the rows are of another width");
        if self.multi > 0 {
            self.average_bags(input);
            self.number_bags(input);
        }
        self.batch(input)
    }

    /// Lets `accumulate` add to the zeroed gradients of the batch last pooled, and then shares
    /// each bag's gradient among its members.
    pub fn backward(
        &mut self,
        input: &Input<'_>,
        row_gradients: &mut [f32],
        accumulate: impl FnOnce(&Batch<'_>, &mut RowGradients<'_>),
    ) {
        assert_eq!(row_gradients.len(), input.rows.len(), "every row has one gradient");
        let width = self.row_width();
        let mut pooled = std::mem::take(&mut self.pooled_gradients);
        pooled.clear();
        pooled.resize(self.pooled.len(), 0.0);

        let mut gradients = RowGradients { rows: row_gradients, pooled: &mut pooled };
        accumulate(&self.batch(input), &mut gradients);

        vectorized!({
            for (bag, gradient) in pooled.chunks_exact(width).enumerate() {
                let members = members(input, self.single, bag);
                let share = 1.0 / members.len() as f32;
                for &member in members {
                    let target = &mut row_gradients[member as usize * width..][..width];
                    simd::add_scaled(target, share, gradient);
                }
            }
        });
        self.pooled_gradients = pooled;
    }

    fn average_bags(&mut self, input: &Input<'_>) {
        let (width, single) = (self.row_width(), self.single);
        self.pooled.resize(input.examples * self.multi * width, 0.0);
        self.pooled.par_chunks_mut(TILE * width).enumerate().for_each(|(tile, means)| {
            means.fill(0.0);
            vectorized!({
                for (bag, mean) in (tile * TILE..).zip(means.chunks_exact_mut(width)) {
                    let members = members(input, single, bag);
                    let share = 1.0 / members.len() as f32;
                    for &member in members {
                        let row = &input.rows[member as usize * width..][..width];
                        simd::add_scaled(mean, share, row);
                    }
                }
            })
        });
    }

    fn number_bags(&mut self, input: &Input<'_>) {
        let first = u32::try_from(input.rows.len() / self.row_width()).expect("rows fit the index");
        let mut pooled_rows = first..;
        self.index.clear();
        for example in 0..input.examples {
            self.index.extend(&input.index[example * self.single..][..self.single]);
            self.index.extend(pooled_rows.by_ref().take(self.multi));
        }
    }

    fn batch<'a>(&'a self, input: &Input<'a>) -> Batch<'a> {
        Batch {
            examples: input.examples,
            fields: self.single + self.multi,
            single_fields: self.single,
            dim: self.dim,
            index: if self.multi > 0 { &self.index } else { input.index },
            rows: input.rows,
            pooled: &self.pooled,
        }
    }
}

#[inline(always)]
fn members<'a>(input: &Input<'a>, single_fields: usize, bag: usize) -> &'a [u32] {
    let all = &input.index[input.examples * single_fields..];
    &all[input.bag_offsets[bag]..input.bag_offsets[bag + 1]]
}

impl Batch<'_> {
    /// The number of rows that are not pooled.
    pub fn input_rows(&self) -> usize {
        self.rows.len() / (self.dim + 1)
    }

    /// The row numbers of one example, by field.
    #[inline(always)]
    pub fn example(&self, example: usize) -> &[u32] {
        &self.index[example * self.fields..][..self.fields]
    }

    /// The row numbers of one field, by example.
    #[inline(always)]
    pub fn field(&self, field: usize) -> impl Iterator<Item = u32> {
        self.index.chunks_exact(self.fields).map(move |example| example[field])
    }

    /// A row: its linear term, and then its vector. `dim` is the batch's own, passed in so that it
    /// can be a constant.
    #[inline(always)]
    pub fn row(&self, number: u32, dim: usize) -> &[f32] {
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
    pub fn row(&mut self, number: u32, dim: usize) -> &mut [f32] {
        let width = dim + 1;
        let start = number as usize * width;
        match start.checked_sub(self.rows.len()) {
            None => &mut self.rows[start..][..width],
            Some(start) => &mut self.pooled[start..][..width],
        }
    }
}
