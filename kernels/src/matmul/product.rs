//! Matrix products, shared among threads in blocks whose bounds depend on the shapes alone.

use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use super::mode::Mode;
use super::sparse;

/// The largest block of a result that one thread computes.
const BLOCK_ROWS: usize = 256;
const BLOCK_COLUMNS: usize = 64;

/// Writes or adds `left · right` to `target`. It is fastest if the last two are row-major.
pub fn multiply(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    mut target: ArrayViewMut2<'_, f32>,
    mode: Mode,
) {
    let (rows, columns) = target.dim();
    if rows > BLOCK_ROWS {
        let (top, bottom) = left.split_at(Axis(0), rows / 2);
        let (first, second) = target.split_at(Axis(0), rows / 2);
        join(|| multiply(top, right, first, mode), || multiply(bottom, right, second, mode));
    } else if columns > BLOCK_COLUMNS {
        let middle = (columns / 2).next_multiple_of(BLOCK_COLUMNS);
        let (near, far) = right.split_at(Axis(1), middle);
        let (first, second) = target.split_at(Axis(1), middle);
        join(|| multiply(left, near, first, mode), || multiply(left, far, second, mode));
    } else {
        #[cfg(target_arch = "x86_64")]
        if super::microkernel::try_multiply(left, right, &mut target, mode) {
            return;
        }
        let kept = if mode == Mode::Overwrite { 0.0 } else { 1.0 };
        general_mat_mul(1.0, &left, &right, kept, &mut target);
    }
}

/// Like [`multiply`], for a `left` in which ReLU has left many zeros. Where it pays, their terms
/// are left out, which shows only in the sign of a zero, or if `right` is not finite.
pub fn multiply_sparse(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    mut target: ArrayViewMut2<'_, f32>,
    mode: Mode,
) {
    if mode == Mode::AddWhole || !sparse::try_multiply(left, right, &mut target, mode) {
        multiply(left, right, target, mode);
    }
}

/// Outside a pool, `rayon::join` would start the global one.
fn join(first: impl FnOnce() + Send, second: impl FnOnce() + Send) {
    if rayon::current_thread_index().is_some() {
        rayon::join(first, second);
    } else {
        first();
        second();
    }
}
