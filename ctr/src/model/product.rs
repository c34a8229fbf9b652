//! Matrix products, shared among threads in blocks whose bounds depend on the shapes alone.

use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, Axis};

/// The largest block of a result that one thread computes.
const BLOCK_ROWS: usize = 256;
const BLOCK_COLUMNS: usize = 64;

/// What a product does with the values already in its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Overwrite,
    Add,
}

/// Writes or adds `left · right` to `target`. It is fastest if the last two are row-major.
pub fn multiply(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    target: ArrayViewMut2<'_, f32>,
    mode: Mode,
) {
    let (rows, columns) = target.dim();
    if rows > BLOCK_ROWS {
        let (top, bottom) = left.split_at(Axis(0), rows / 2);
        let (first, second) = target.split_at(Axis(0), rows / 2);
        rayon::join(|| multiply(top, right, first, mode), || multiply(bottom, right, second, mode));
    } else if columns > BLOCK_COLUMNS {
        let middle = (columns / 2).next_multiple_of(BLOCK_COLUMNS);
        let (near, far) = right.split_at(Axis(1), middle);
        let (first, second) = target.split_at(Axis(1), middle);
        rayon::join(|| multiply(left, near, first, mode), || multiply(left, far, second, mode));
    } else {
        multiply_block(left, right, target, mode);
    }
}

/// Like [`multiply`], for a `left` in which ReLU has left many zeros.
pub fn multiply_sparse(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    mut target: ArrayViewMut2<'_, f32>,
    mode: Mode,
) {
    if !super::sparse::try_multiply(left, right, &mut target, mode) {
        multiply(left, right, target, mode);
    }
}

fn multiply_block(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    mut target: ArrayViewMut2<'_, f32>,
    mode: Mode,
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(kernel) = super::microkernel::Kernel::available().next()
        && kernel.try_multiply(left, right, &mut target, mode)
    {
        return;
    }
    general_mat_mul(1.0, &left, &right, if mode == Mode::Add { 1.0 } else { 0.0 }, &mut target);
}
