//! Gives every field of every example one row, so that the rest of the model never sees a bag.
//!
//! A bag's row is the mean of its members' rows. These pooled rows are numbered after the input's.

use rayon::prelude::*;
use rowferry_kernels::nn::{self, Batch, RowGradients};
use rowferry_kernels::{Bagging, Pooling, pool_backward};

use super::architecture::Architecture;
use super::interface::Input;
use super::matrix::TILE;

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

impl Fields {
    pub fn new(architecture: &Architecture) -> Fields {
        let Architecture { single_fields: single, multi_fields: multi, .. } = *architecture;
        let dim = architecture.row_width() - 1;
        Fields { single, multi, dim, index: vec![], pooled: vec![], pooled_gradients: vec![] }
    }

    fn row_width(&self) -> usize {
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
        accumulate: impl FnOnce(&Batch<'_>, RowGradients<'_>),
    ) {
        assert_eq!(row_gradients.len(), input.rows.len(), "every row has one gradient");
        let width = self.row_width();
        let mut pooled = std::mem::take(&mut self.pooled_gradients);
        pooled.clear();
        pooled.resize(self.pooled.len(), 0.0);

        accumulate(&self.batch(input), RowGradients { rows: row_gradients, pooled: &mut pooled });
        if !pooled.is_empty() {
            let bags =
                Bagging { offsets: input.bag_offsets, weights: None, pooling: Pooling::Mean };
            pool_backward(&pooled, width, self.members(input), bags, row_gradients);
        }
        self.pooled_gradients = pooled;
    }

    fn members<'a>(&self, input: &Input<'a>) -> &'a [u32] {
        &input.index[input.examples * self.single..]
    }

    fn average_bags(&mut self, input: &Input<'_>) {
        let width = self.row_width();
        let members = self.members(input);
        self.pooled.resize(input.examples * self.multi * width, 0.0);
        self.pooled.par_chunks_mut(TILE * width).enumerate().for_each(|(tile, means)| {
            nn::average_bags(input.rows, width, members, &input.bag_offsets[tile * TILE..], means);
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
