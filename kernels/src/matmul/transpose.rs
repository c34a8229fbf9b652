//! The transpose, in squares of four by four, which every CPU has vectors for.

use ndarray::ArrayView2;
use wide::f32x4;

/// Values in a cache line.
const LINE: usize = 16;

/// Writes the transpose of the row-major `source` to `target`.
pub fn transpose(source: ArrayView2<'_, f32>, target: &mut [f32]) {
    let (height, width) = source.dim();
    if source.is_empty() {
        return;
    }
    let source = source.to_slice().expect("the source is row-major");
    let banded_rows = height / LINE * LINE;
    let banded_columns = width / 4 * 4;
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
        let done = if column < banded_columns { banded_rows } else { 0 };
        for row in done..height {
            target[row] = source[row * width + column];
        }
    }
}
