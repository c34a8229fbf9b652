//! Pools bags of rows into one row each, as `torch.nn.EmbeddingBag` does.
//!
//! Bag `b` is the entries `offsets[b]..offsets[b + 1]` of `index`. Entry `i` stands for row
//! `index[i]`, times `weights[i]` if there are weights.

use std::ops::Range;

use super::gather::{PREFETCH_AHEAD, prefetch_ahead};
use crate::simd::{add_scaled, assign, dispatch_rows, prefetch_span};

/// How a bag's rows become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// Their sum, in order.
    Sum,
    /// Their sum divided by their number, whatever their weights.
    Mean,
}

/// How the entries of an index form bags.
#[derive(Clone, Copy, Debug)]
pub struct Bagging<'a> {
    /// One more than there are bags, from 0 to the number of entries.
    pub offsets: &'a [usize],
    /// One for each entry.
    pub weights: Option<&'a [f32]>,
    pub pooling: Pooling,
}

impl Bagging<'_> {
    pub(crate) fn count(&self, index: &[u32]) -> usize {
        let offsets = self.offsets;
        let entries = index.len();
        assert!(
            offsets.first() == Some(&0) && offsets.last() == Some(&entries) && offsets.is_sorted(),
            "`offsets` must rise from 0 to the {entries} entries of `index`",
        );
        let is_weighted_alike = self.weights.is_none_or(|weights| weights.len() == entries);
        assert!(is_weighted_alike, "each entry needs a weight");
        offsets.len() - 1
    }
}

/// Fills `out` with the pooled rows of the bags from `first` on.
pub(crate) fn pool_from(
    first: usize,
    rows: &[&[f32]],
    width: usize,
    index: &[u32],
    Bagging { offsets, weights, pooling }: Bagging<'_>,
    (out, stride): (&mut [f32], usize),
) {
    dispatch_rows!(width, move |width| {
        for (out, bag) in out.chunks_mut(stride).zip(offsets[first..].windows(2)) {
            let out = &mut out[..width];
            let entries = bag[0]..bag[1];
            if width == 16 || width == 64 {
                // With a constant width, this sum stays in registers.
                let mut sum = [0.0; 64];
                add_bag(&mut sum[..width], rows, index, weights, entries);
                assign(out, &sum[..width]);
            } else {
                out.fill(0.0);
                add_bag(out, rows, index, weights, entries);
            }
            let count = bag[1] - bag[0];
            if pooling == Pooling::Mean && count > 1 {
                for sum in out {
                    *sum /= count as f32;
                }
            }
        }
    });
}

#[inline(always)]
fn add_bag(
    sum: &mut [f32],
    rows: &[&[f32]],
    index: &[u32],
    weights: Option<&[f32]>,
    bag: Range<usize>,
) {
    let width = sum.len();
    for at in bag {
        if let Some(&row) = index.get(at + PREFETCH_AHEAD) {
            prefetch_span(rows[row as usize], 0, width);
        }
        let weight = weights.map_or(1.0, |weights| weights[at]);
        let row = &rows[index[at] as usize][..width];
        if width == 16 || width == 64 {
            sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
        } else {
            add_scaled(sum, row, weight);
        }
    }
}

/// Adds the gradient of the pooling with respect to its rows to `row_gradients`, in order of entry.
pub fn pool_backward(
    bag_gradients: &[f32],
    width: usize,
    index: &[u32],
    bags: Bagging<'_>,
    row_gradients: &mut [f32],
) {
    let needed = bags.count(index) * width;
    assert_eq!(bag_gradients.len(), needed, "`bag_gradients` needs a row per bag");
    if !bag_gradients.is_empty() {
        pool_backward_strided((bag_gradients, width), width, index, bags, row_gradients);
    }
}

pub(crate) fn pool_backward_strided(
    (bag_gradients, stride): (&[f32], usize),
    width: usize,
    index: &[u32],
    Bagging { offsets, weights, pooling }: Bagging<'_>,
    row_gradients: &mut [f32],
) {
    dispatch_rows!(width, move |width| {
        for (gradient, bag) in bag_gradients.chunks(stride).zip(offsets.windows(2)) {
            let gradient = &gradient[..width];
            let divisor = match pooling {
                Pooling::Sum => 1.0,
                Pooling::Mean => (bag[1] - bag[0]) as f32,
            };
            for at in bag[0]..bag[1] {
                prefetch_ahead(row_gradients, width, width, index, at);
                let weight = weights.map_or(1.0, |weights| weights[at]);
                let row = &mut row_gradients[index[at] as usize * width..][..width];
                add_scaled(row, gradient, weight / divisor);
            }
        }
    });
}
