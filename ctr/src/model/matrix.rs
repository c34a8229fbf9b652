//! A row-major buffer that changes shape from step to step without allocating.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2};
use rayon::prelude::*;
use wide::f32x4;

use super::TILE;

/// Values in a cache line. A vector load that straddles two lines costs double.
const LINE: usize = 16;

#[derive(Default)]
pub struct Matrix {
    storage: Vec<f32>,
    /// Where in `storage` the first cache line starts.
    start: usize,
    rows: usize,
    columns: usize,
}

impl Matrix {
    /// Sets the shape. The values are then arbitrary.
    pub fn reshape(&mut self, rows: usize, columns: usize) {
        let needed = rows * columns + LINE;
        if self.storage.len() < needed {
            self.storage.resize(needed, 0.0);
            self.start = self.storage.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LINE;
        }
        (self.rows, self.columns) = (rows, columns);
    }

    /// Becomes the transpose of `source`.
    pub fn transpose_from(&mut self, source: ArrayView2<'_, f32>) {
        self.reshape(source.ncols(), source.nrows());
        transpose(source, self.values_mut());
    }

    #[inline(always)]
    pub fn values(&self) -> &[f32] {
        &self.storage[self.start..][..self.rows * self.columns]
    }

    #[inline(always)]
    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..][..self.rows * self.columns]
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.storage[self.start + row * self.columns..][..self.columns]
    }

    pub fn view(&self) -> ArrayView2<'_, f32> {
        view(self.values(), self.rows, self.columns)
    }

    pub fn view_mut(&mut self) -> ArrayViewMut2<'_, f32> {
        let (rows, columns) = (self.rows, self.columns);
        view_mut(self.values_mut(), rows, columns)
    }

    /// The numbers and the values of each [`TILE`] rows. There are none without columns.
    pub fn par_tiles_mut(
        &mut self,
    ) -> impl IndexedParallelIterator<Item = (Range<usize>, &mut [f32])> {
        let columns = self.columns.max(1);
        self.values_mut()
            .par_chunks_mut(TILE * columns)
            .enumerate()
            .map(move |(tile, values)| (tile * TILE..tile * TILE + values.len() / columns, values))
    }
}

/// Writes the transpose of the row-major `source` to `target`.
pub fn transpose(source: ArrayView2<'_, f32>, target: &mut [f32]) {
    let (height, width) = source.dim();
    if source.is_empty() {
        return;
    }
    let source = source.to_slice().expect("the source is row-major");
    let (rows, columns) = (height / LINE * LINE, width / 4 * 4);
    // A band of source rows fills one cache line of each target row, four by four.
    for (top, band) in (0..).step_by(LINE).zip(source.chunks_exact(LINE * width)) {
        for (left, targets) in (0..).step_by(4).zip(target.chunks_exact_mut(4 * height)) {
            for (top, band) in (top..).step_by(4).zip(band.chunks_exact(4 * width)) {
                let load = |row: usize| f32x4::from(&band[row * width + left..][..4]);
                let square = f32x4::transpose([load(0), load(1), load(2), load(3)]);
                for (column, values) in square.iter().enumerate() {
                    targets[column * height + top..][..4].copy_from_slice(values.as_array());
                }
            }
        }
    }
    for (column, target) in target.chunks_exact_mut(height).enumerate() {
        for row in if column < columns { rows } else { 0 }..height {
            target[row] = source[row * width + column];
        }
    }
}

/// The row numbers of each [`TILE`] rows.
pub fn tiles(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(TILE).map(move |start| start..rows.min(start + TILE))
}

pub fn view(values: &[f32], rows: usize, columns: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((rows, columns), values).expect("the values fill the shape")
}

pub fn view_mut(values: &mut [f32], rows: usize, columns: usize) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((rows, columns), values).expect("the values fill the shape")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transpose_matches_ndarray_on_every_kind_of_edge() {
        for (rows, columns) in [(1, 1), (1, 40), (40, 1), (16, 4), (32, 7), (35, 8), (53, 19)] {
            let values: Vec<f32> = (0..rows * columns).map(|value| value as f32).collect();
            let (source, mut transposed) = (view(&values, rows, columns), Matrix::default());
            transposed.transpose_from(source);
            assert_eq!(transposed.view(), source.t());
        }
    }
}
