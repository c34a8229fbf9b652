//! A row-major buffer that changes shape from step to step without allocating.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2};
use rayon::prelude::*;
use rowferry_kernels::matmul::transpose;

/// Examples that are handled together: few enough that their activations stay in the L2 cache.
pub const TILE: usize = 256;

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
        self.rows = rows;
        self.columns = columns;
    }

    /// Becomes the transpose of `source`.
    pub fn transpose_from(&mut self, source: ArrayView2<'_, f32>) {
        self.reshape(source.ncols(), source.nrows());
        transpose(source, self.values_mut());
    }

    pub fn values(&self) -> &[f32] {
        &self.storage[self.start..][..self.rows * self.columns]
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..][..self.rows * self.columns]
    }

    pub fn view(&self) -> ArrayView2<'_, f32> {
        view(self.values(), self.rows, self.columns)
    }

    pub fn view_mut(&mut self) -> ArrayViewMut2<'_, f32> {
        let Self { rows, columns, .. } = *self;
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

/// Cuts `0..rows` into ranges of `size`.
pub fn ranges(rows: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(size).map(move |start| start..rows.min(start + size))
}

pub fn view(values: &[f32], rows: usize, columns: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((rows, columns), values).expect("the values fill the shape")
}

pub fn view_mut(values: &mut [f32], rows: usize, columns: usize) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((rows, columns), values).expect("the values fill the shape")
}

pub fn values(view: ArrayView2<'_, f32>) -> &[f32] {
    view.to_slice().expect("the matrix is row-major")
}
