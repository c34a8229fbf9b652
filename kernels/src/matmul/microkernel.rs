//! A register-blocked matrix product for AVX-512 and AVX2.
//!
//! ndarray allocates a buffer and copies both operands into it on every call, which the small
//! blocks of a training step do not repay. This kernel copies only a panel of the right operand
//! that fits the L1 cache, and reads the left operand where it lies.
//!
//! Each result is one chain of fused multiply-adds, so both widths give the same bits.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use ndarray::{ArrayView2, ArrayViewMut2};

use super::mode::Mode;
use crate::simd::{Level, dispatch};

/// The most rows of the right operand in one panel.
const DEPTH: usize = Mode::WHOLE_DEPTH;
/// The most vectors across one panel.
const WIDTH: usize = 4;

/// Writes or adds `left · right` to `target`. Does nothing and returns false at the baseline level,
/// if an operand is empty, or if the rows of `right` or `target` are not contiguous.
pub(super) fn try_multiply(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    target: &mut ArrayViewMut2<'_, f32>,
    mode: Mode,
) -> bool {
    let (rows, depth) = left.dim();
    let columns = right.ncols();
    assert_eq!((right.nrows(), target.dim()), (depth, (rows, columns)), "shapes disagree");
    let contiguous = columns == 1 || (right.strides()[1] == 1 && target.strides()[1] == 1);
    if left.is_empty() || right.is_empty() || !contiguous {
        return false;
    }
    let product = Product {
        rows,
        depth,
        columns,
        left: left.as_ptr(),
        left_strides: [left.strides()[0], left.strides()[1]],
        right: right.as_ptr(),
        right_stride: right.strides()[0],
        target: target.as_mut_ptr(),
        target_stride: target.strides()[0],
        mode,
    };
    dispatch!(move |simd| {
        // SAFETY: a `Simd` exists only for a level that this CPU has, and `product` describes three
        // views that are borrowed for this call, with the shapes and strides checked above.
        unsafe {
            match simd.level() {
                // 6 x 4 sums take 24 of the 32 registers.
                Level::Avx512 => product.by_panels::<__m512>(4),
                // 6 x 2 sums take 12 of the 16 registers.
                Level::Avx2 => product.by_panels::<__m256>(2),
                Level::Baseline => return false,
            }
        }
        true
    })
}

/// `target[rows, columns]`, `left[rows, depth]` and `right[depth, columns]`, none of them empty.
///
/// Its methods are safe to call if the pointers are valid for these shapes and strides, nothing
/// else uses the target, and the CPU has the instructions of the `Vector`.
#[derive(Clone, Copy)]
struct Product {
    rows: usize,
    depth: usize,
    columns: usize,
    left: *const f32,
    left_strides: [isize; 2],
    right: *const f32,
    right_stride: isize,
    target: *mut f32,
    target_stride: isize,
    mode: Mode,
}

impl Product {
    /// Cuts the right operand into panels that are at most `width` vectors across.
    #[inline(always)]
    unsafe fn by_panels<V: Vector>(self, width: usize) {
        let even_depth = self.depth.div_ceil(self.depth.div_ceil(DEPTH));
        for step in (0..self.depth).step_by(even_depth) {
            for column in (0..self.columns).step_by(width * V::LANES) {
                // SAFETY: `step` and `column` are in bounds, and the part ends within the whole.
                unsafe {
                    let part = Product {
                        depth: even_depth.min(self.depth - step),
                        columns: (width * V::LANES).min(self.columns - column),
                        left: self.left.offset(step as isize * self.left_strides[1]),
                        right: self.right.offset(step as isize * self.right_stride).add(column),
                        target: self.target.add(column),
                        mode: if step == 0 { self.mode } else { Mode::Add },
                        ..self
                    };
                    match part.columns.div_ceil(V::LANES) {
                        1 => part.one_panel::<V, 1>(),
                        2 => part.one_panel::<V, 2>(),
                        3 => part.one_panel::<V, 3>(),
                        _ => part.one_panel::<V, WIDTH>(),
                    }
                }
            }
        }
    }

    /// Needs a depth of at most [`DEPTH`], and columns that end in the last of `VECTORS` vectors.
    #[inline(always)]
    unsafe fn one_panel<V: Vector, const VECTORS: usize>(self) {
        let mut panel = [const { MaybeUninit::<[V; VECTORS]>::uninit() }; DEPTH];
        let panel = &mut panel[..self.depth];
        // SAFETY: only the `depth` rows of `right` are read, and they initialize all of `panel`.
        // Each block of rows ends at or before `self.rows`.
        unsafe {
            let last = V::mask(self.columns - (VECTORS - 1) * V::LANES);
            for (step, row) in panel.iter_mut().enumerate() {
                row.write(load_row(self.right.offset(step as isize * self.right_stride), last));
            }
            let panel = panel.assume_init_ref();
            let mut row = 0;
            while row < self.rows {
                row += match self.rows - row {
                    6.. => self.in_registers::<V, 6, VECTORS>(row, panel, last),
                    2.. => self.in_registers::<V, 2, VECTORS>(row, panel, last),
                    _ => self.in_registers::<V, 1, VECTORS>(row, panel, last),
                };
            }
        }
    }

    /// Computes `ROWS` rows of the target from `first` on, and returns their number.
    #[inline(always)]
    unsafe fn in_registers<V: Vector, const ROWS: usize, const VECTORS: usize>(
        self,
        first: usize,
        panel: &[[V; VECTORS]],
        last: V::Mask,
    ) -> usize {
        let [row_stride, step_stride] = self.left_strides;
        // SAFETY: the caller keeps the rows in bounds, the panel has `depth` steps, and the mask
        // ends each row of the target at `columns`.
        unsafe {
            let mut left = self.left.offset(first as isize * row_stride);
            let target = self.target.offset(first as isize * self.target_stride);
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            if self.mode == Mode::Add {
                for (row, sums) in sums.iter_mut().enumerate() {
                    *sums = load_row(target.offset(row as isize * self.target_stride), last);
                }
            }
            // The next rows of the target are far apart, and often out of the cache.
            for row in ROWS..2 * ROWS {
                let next = target.wrapping_offset(row as isize * self.target_stride);
                for vector in 0..VECTORS {
                    _mm_prefetch::<_MM_HINT_T0>(next.wrapping_add(vector * V::LANES).cast());
                }
            }
            for right in panel {
                for (row, sums) in sums.iter_mut().enumerate() {
                    let factor = V::splat(*left.offset(row as isize * row_stride));
                    for (sum, &right) in sums.iter_mut().zip(right) {
                        *sum = factor.mul_add(right, *sum);
                    }
                }
                left = left.wrapping_offset(step_stride);
            }
            if self.mode == Mode::AddWhole {
                for (row, sums) in sums.iter_mut().enumerate() {
                    let earlier: [V; VECTORS] =
                        load_row(target.offset(row as isize * self.target_stride), last);
                    for (sum, earlier) in sums.iter_mut().zip(earlier) {
                        *sum = sum.mul_add(V::splat(1.0), earlier);
                    }
                }
            }
            for (row, &sums) in sums.iter().enumerate() {
                store_row(target.offset(row as isize * self.target_stride), last, sums);
            }
        }
        ROWS
    }
}

/// Reads `VECTORS` vectors, of the last only the lanes in `last`. These must all be readable.
#[inline(always)]
unsafe fn load_row<V: Vector, const VECTORS: usize>(
    source: *const f32,
    last: V::Mask,
) -> [V; VECTORS] {
    // SAFETY: passed on from the caller.
    unsafe {
        let mut row = [V::load_masked(source.add((VECTORS - 1) * V::LANES), last); VECTORS];
        for (number, vector) in row[..VECTORS - 1].iter_mut().enumerate() {
            *vector = source.cast::<V>().add(number).read_unaligned();
        }
        row
    }
}

/// Writes `VECTORS` vectors, of the last only the lanes in `last`. These must all be writable.
#[inline(always)]
unsafe fn store_row<V: Vector, const VECTORS: usize>(
    target: *mut f32,
    last: V::Mask,
    row: [V; VECTORS],
) {
    // SAFETY: passed on from the caller.
    unsafe {
        for (number, &vector) in row[..VECTORS - 1].iter().enumerate() {
            target.cast::<V>().add(number).write_unaligned(vector);
        }
        row[VECTORS - 1].store_masked(target.add((VECTORS - 1) * V::LANES), last);
    }
}

/// A SIMD register. Every method needs a CPU that has it, and memory that is valid in the lanes
/// of the mask.
trait Vector: Copy {
    const LANES: usize;
    type Mask: Copy;
    /// Selects the first `lanes` lanes, from 1 to all.
    unsafe fn mask(lanes: usize) -> Self::Mask;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    unsafe fn load_masked(source: *const f32, mask: Self::Mask) -> Self;
    unsafe fn store_masked(self, target: *mut f32, mask: Self::Mask);
}

// Each body is one intrinsic whose requirements are those of the trait.
#[allow(unsafe_op_in_unsafe_fn)]
impl Vector for __m512 {
    const LANES: usize = 16;
    type Mask = __mmask16;

    #[inline(always)]
    unsafe fn mask(lanes: usize) -> __mmask16 {
        u16::MAX >> (16 - lanes)
    }
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        _mm512_set1_ps(value)
    }
    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        _mm512_fmadd_ps(self, factor, addend)
    }
    #[inline(always)]
    unsafe fn load_masked(source: *const f32, mask: __mmask16) -> Self {
        _mm512_maskz_loadu_ps(mask, source)
    }
    #[inline(always)]
    unsafe fn store_masked(self, target: *mut f32, mask: __mmask16) {
        _mm512_mask_storeu_ps(target, mask, self)
    }
}

#[allow(unsafe_op_in_unsafe_fn)]
impl Vector for __m256 {
    const LANES: usize = 8;
    /// `None` selects all lanes: a masked store is slow on AMD's CPUs.
    type Mask = Option<__m256i>;

    #[inline(always)]
    unsafe fn mask(lanes: usize) -> Self::Mask {
        let numbers = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        (lanes < 8).then_some(_mm256_cmpgt_epi32(_mm256_set1_epi32(lanes as i32), numbers))
    }
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        _mm256_set1_ps(value)
    }
    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        _mm256_fmadd_ps(self, factor, addend)
    }
    #[inline(always)]
    unsafe fn load_masked(source: *const f32, mask: Self::Mask) -> Self {
        match mask {
            Some(mask) => _mm256_maskload_ps(source, mask),
            None => _mm256_loadu_ps(source),
        }
    }
    #[inline(always)]
    unsafe fn store_masked(self, target: *mut f32, mask: Self::Mask) {
        match mask {
            Some(mask) => _mm256_maskstore_ps(target, mask, self),
            None => _mm256_storeu_ps(target, self),
        }
    }
}
