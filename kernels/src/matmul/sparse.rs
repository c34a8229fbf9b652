//! A matrix product that skips the zeros of its left operand.
//!
//! ReLU zeroes half or more of all activations and deltas. One row of sums stays in registers, and
//! each value that is not zero adds a row of a panel that lies in the L1 cache. That takes a load
//! for every multiply-add, which CPUs can just sustain. The sums run in the dense kernel's order.

use std::sync::LazyLock;

use ndarray::{ArrayView2, ArrayViewMut2};
use rayon::prelude::*;

use super::mode::Mode;
use crate::simd::{Simd, assign, dispatch, prefetch_lines};

/// The rows of the right operand in one panel, and so the bits in one word of a pattern.
const DEPTH: usize = u64::BITS as usize;
/// Values in a cache line. Panels are whole lines across.
const LINE: usize = 16;
/// The sums of so many lines fit AVX2's registers, and their panel fits 32 KiB.
const NARROW_LINES: usize = 6;
/// More sums at once keep two multiply-add units busy. They need AVX-512's registers and 48 KiB.
const WIDE_LINES: usize = 9;
/// With fewer columns, each multiply-add would wait for the one before.
const LEAST_COLUMNS: usize = 4 * LINE;
/// Above this share of values that are not zero, the dense kernel is faster.
const MOST_DENSITY: f32 = 0.68;
/// Fewer rows than this do not repay a thread's own copy of the panels.
const LEAST_ROWS_PER_THREAD: usize = 32;

static HAS_LARGE_L1_CACHE: LazyLock<bool> = LazyLock::new(|| l1_cache_kib() >= Some(48));

fn l1_cache_kib() -> Option<u32> {
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index0/size").ok()?;
    size.trim_end().strip_suffix('K')?.parse().ok()
}

/// Writes or adds `left · right` to `target`. Does nothing and returns false if that would not pay,
/// or unless `left` lies in one piece and the others do so row by row.
pub(super) fn try_multiply(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    target: &mut ArrayViewMut2<'_, f32>,
    mode: Mode,
) -> bool {
    // The choice changes no bit.
    let is_wide = Simd::current().has_avx512() && *HAS_LARGE_L1_CACHE;
    try_with_panels(if is_wide { WIDE_LINES } else { NARROW_LINES }, left, right, target, mode)
}

fn try_with_panels(
    most_lines: usize,
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    target: &mut ArrayViewMut2<'_, f32>,
    mode: Mode,
) -> bool {
    let (rows, depth) = left.dim();
    let columns = right.ncols();
    assert_eq!((right.nrows(), target.dim()), (depth, (rows, columns)), "shapes disagree");
    if columns < LEAST_COLUMNS || left.is_empty() || !Simd::current().has_fma() {
        return false;
    }
    let Some(right) = right.to_slice() else { return false };
    let Some(target) = target.as_slice_mut() else { return false };
    let Some(left) = &Left::new(left) else { return false };
    let kept: usize = dispatch!(|_| left.pattern.iter().map(|w| w.count_ones() as usize).sum());
    if kept as f32 > MOST_DENSITY * (rows * depth) as f32 {
        return false;
    }
    if rayon::current_thread_index().is_none() {
        Product { left, first_row: 0, right, target, columns, mode }.by_panels(most_lines);
        return true;
    }
    // Each result is one chain, so where the rows are cut changes no bit.
    let run = rows.div_ceil(rayon::current_num_threads()).max(LEAST_ROWS_PER_THREAD);
    target.par_chunks_mut(run * columns).enumerate().for_each(|(number, target)| {
        Product { left, first_row: number * run, right, target, columns, mode }
            .by_panels(most_lines)
    });
    true
}

/// The left operand, and where it is not zero.
struct Left<'a> {
    values: &'a [f32],
    rows: usize,
    row_stride: usize,
    step_stride: usize,
    /// For each [`DEPTH`] columns, a word for each row.
    pattern: Vec<u64>,
}

impl<'a> Left<'a> {
    fn new(view: ArrayView2<'a, f32>) -> Option<Self> {
        let (rows, depth) = view.dim();
        let mut pattern = vec![0; depth.div_ceil(DEPTH) * rows];
        if let Some(values) = view.to_slice() {
            mark_rows(values, depth, &mut pattern);
            return Some(Left { values, rows, row_stride: depth, step_stride: 1, pattern });
        }
        let values = view.reversed_axes().to_slice()?;
        mark_columns(values, rows, &mut pattern);
        Some(Left { values, rows, row_stride: 1, step_stride: rows, pattern })
    }

    /// Asks for the part of a block that the rows soon after `row` need.
    #[inline(always)]
    fn prefetch_ahead(&self, block: &[f32], row: usize) {
        if self.step_stride == 1 {
            prefetch_lines(block, (row + 2) * self.row_stride, DEPTH);
        } else {
            // A line of each column serves `LINE` rows, so each row asks for its share of the next.
            for step in 0..DEPTH / LINE {
                let step = row % LINE * (DEPTH / LINE) + step;
                prefetch_lines(block, step * self.step_stride + row / LINE * LINE + LINE, 1);
            }
        }
    }
}

fn mark_rows(values: &[f32], depth: usize, pattern: &mut [u64]) {
    let rows = values.len() / depth;
    dispatch!(|_| {
        for (row, values) in values.chunks_exact(depth).enumerate() {
            let (blocks, rest) = values.as_chunks::<DEPTH>();
            for (block, values) in blocks.iter().enumerate() {
                pattern[block * rows + row] = bits(&values[..32]) | bits(&values[32..]) << 32;
            }
            if !rest.is_empty() {
                let (low, high) = rest.split_at(rest.len().min(32));
                pattern[blocks.len() * rows + row] = bits(low) | bits(high) << 32;
            }
        }
    })
}

/// For up to 32 values. In words of their own size, the compiler vectorizes this.
#[inline(always)]
fn bits(values: &[f32]) -> u64 {
    let mut bits = 0u32;
    for (bit, &value) in values.iter().enumerate() {
        bits |= u32::from(value != 0.0) << bit;
    }
    bits.into()
}

fn mark_columns(values: &[f32], rows: usize, pattern: &mut [u64]) {
    dispatch!(|_| {
        for (words, block) in pattern.chunks_exact_mut(rows).zip(values.chunks(DEPTH * rows)) {
            for (bit, column) in block.chunks_exact(rows).enumerate() {
                for (word, &value) in words.iter_mut().zip(column) {
                    *word |= u64::from(value != 0.0) << bit;
                }
            }
        }
    })
}

/// The rows of a product from `first_row` on that `target` holds.
struct Product<'a> {
    left: &'a Left<'a>,
    first_row: usize,
    right: &'a [f32],
    target: &'a mut [f32],
    columns: usize,
    mode: Mode,
}

#[repr(align(64))]
struct Panel<const WIDTH: usize>([[f32; WIDTH]; DEPTH]);

impl Product<'_> {
    /// Cuts the columns into panels of about equal width.
    fn by_panels(mut self, most_lines: usize) {
        let lines = self.columns.div_ceil(LINE);
        let panels = lines.div_ceil(most_lines);
        for panel in 0..panels {
            let start = lines * panel / panels;
            let end = lines * (panel + 1) / panels;
            match end - start {
                ..=4 => self.fill::<{ 4 * LINE }>(start * LINE, end * LINE),
                5 => self.fill::<{ 5 * LINE }>(start * LINE, end * LINE),
                6 => self.fill::<{ 6 * LINE }>(start * LINE, end * LINE),
                7 => self.fill::<{ 7 * LINE }>(start * LINE, end * LINE),
                8 => self.fill::<{ 8 * LINE }>(start * LINE, end * LINE),
                _ => self.fill::<{ WIDE_LINES * LINE }>(start * LINE, end * LINE),
            }
        }
    }

    /// Computes the target's columns from `start` to `end`, of which there are at most `WIDTH`.
    fn fill<const WIDTH: usize>(&mut self, start: usize, end: usize) {
        let Product { left, first_row, right, columns, mode, .. } = *self;
        let rows = self.target.len() / columns;
        let width = end.min(columns) - start;
        let mut panel = Panel([[0.0; WIDTH]; DEPTH]);
        let blocks = right.chunks(DEPTH * columns).zip(left.pattern.chunks_exact(left.rows));
        for (block, (right, words)) in blocks.enumerate() {
            let factors =
                &left.values[block * DEPTH * left.step_stride + first_row * left.row_stride..];
            let overwrites = block == 0 && mode == Mode::Overwrite;
            let target = &mut self.target[start..];
            dispatch!(|simd| {
                // Also spares compiling the rest for a level that never runs it.
                assert!(simd.has_fma());
                for (packed, row) in panel.0.iter_mut().zip(right.chunks_exact(columns)) {
                    assign(&mut packed[..width], &row[start..][..width]);
                }
                for (row, &word) in words[first_row..][..rows].iter().enumerate() {
                    left.prefetch_ahead(factors, row);
                    prefetch_lines(target, (row + 2) * columns, WIDTH);
                    if word == 0 && !overwrites {
                        continue;
                    }
                    let factors = &factors[row * left.row_stride..];
                    let stride = left.step_stride;
                    let sums = &mut target[row * columns..][..width];
                    match <&mut [f32; WIDTH]>::try_from(&mut *sums) {
                        Ok(sums) => panel.add_rows(word, factors, stride, sums, overwrites),
                        Err(_) => {
                            let mut padded = [0.0; WIDTH];
                            padded[..width].copy_from_slice(sums);
                            panel.add_rows(word, factors, stride, &mut padded, overwrites);
                            sums.copy_from_slice(&padded[..width]);
                        }
                    }
                }
            });
        }
    }
}

impl<const WIDTH: usize> Panel<WIDTH> {
    /// Adds to `target` the rows whose bits are set in `word`, each times its factor.
    #[inline(always)]
    fn add_rows(
        &self,
        mut word: u64,
        factors: &[f32],
        stride: usize,
        target: &mut [f32; WIDTH],
        overwrites: bool,
    ) {
        let mut sums = if overwrites { [0.0; WIDTH] } else { *target };
        while word != 0 {
            let step = word.trailing_zeros() as usize;
            let factor = factors[step * stride];
            let row = &self.0[step];
            for lane in 0..WIDTH {
                sums[lane] = factor.mul_add(row[lane], sums[lane]);
            }
            word &= word - 1;
        }
        *target = sums;
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::*;

    /// The CPU decides the width of the panels, so `tests/` may never meet the wide ones.
    #[test]
    fn wide_panels_match_ndarray() {
        // Small whole numbers, whose sums are exact in any order.
        let left =
            Array2::from_shape_fn((33, DEPTH + 1), |(i, j)| ((i + j * j) % 3 / 2 * j) as f32);
        for columns in [97, 112, 113, 128, 143, 144, 145, 200] {
            let right = Array2::from_shape_fn((DEPTH + 1, columns), |(i, j)| (i * 7 + j) as f32);
            let mut found = Array2::from_elem((33, columns), f32::NAN);
            let target = &mut found.view_mut();
            if try_with_panels(WIDE_LINES, left.view(), right.view(), target, Mode::Overwrite) {
                assert_eq!(found, left.dot(&right), "{columns} columns");
            } else {
                assert!(!Simd::current().has_fma());
            }
        }
    }
}
