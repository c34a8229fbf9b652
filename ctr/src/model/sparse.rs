//! A matrix product that skips the zeros of its left operand.
//!
//! ReLU zeroes half or more of all activations and deltas. One row of sums stays in registers, and
//! each value that is not zero adds a row of a panel that lies in the L1 cache. That takes a load
//! for every multiply-add, which CPUs can just sustain. The sums run in the dense kernel's order.

use std::sync::LazyLock;

use ndarray::{ArrayView2, ArrayViewMut2};
use rayon::prelude::*;

use super::product::Mode;
use super::simd::{self, vectorized};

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

/// The most lines across a panel on this CPU. The choice changes no bit.
static MOST_LINES: LazyLock<usize> = LazyLock::new(|| {
    if simd::has_avx512() && l1_cache_kib() >= Some(48) { WIDE_LINES } else { NARROW_LINES }
});

fn l1_cache_kib() -> Option<u32> {
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index0/size").ok()?;
    size.trim_end().strip_suffix('K')?.parse().ok()
}

/// Writes or adds `left · right` to `target`. Does nothing and returns false if that would not pay,
/// or unless `left` lies in one piece and the others do so row by row.
pub fn try_multiply(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    target: &mut ArrayViewMut2<'_, f32>,
    mode: Mode,
) -> bool {
    try_with_panels(*MOST_LINES, left, right, target, mode)
}

fn try_with_panels(
    most_lines: usize,
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    target: &mut ArrayViewMut2<'_, f32>,
    mode: Mode,
) -> bool {
    let ((rows, depth), columns) = (left.dim(), right.ncols());
    assert_eq!((right.nrows(), target.dim()), (depth, (rows, columns)), "shapes disagree");
    if columns < LEAST_COLUMNS || left.is_empty() || !simd::has_fused_multiply_add() {
        return false;
    }
    let (Some(right), Some(target)) = (right.to_slice(), target.as_slice_mut()) else {
        return false;
    };
    let Some(left) = &Left::new(left) else { return false };
    let kept: usize = vectorized!({ left.pattern.iter().map(|w| w.count_ones() as usize).sum() });
    if kept as f32 > MOST_DENSITY * (rows * depth) as f32 {
        return false;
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
}

fn mark_rows(values: &[f32], depth: usize, pattern: &mut [u64]) {
    let rows = values.len() / depth;
    vectorized!({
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
    vectorized!({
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
            let (start, end) = (lines * panel / panels, lines * (panel + 1) / panels);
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
        let (width, mut panel) = (end.min(columns) - start, Panel([[0.0; WIDTH]; DEPTH]));
        let blocks = right.chunks(DEPTH * columns).zip(left.pattern.chunks_exact(left.rows));
        for (block, (right, words)) in blocks.enumerate() {
            let factors =
                &left.values[block * DEPTH * left.step_stride + first_row * left.row_stride..];
            let overwrites = block == 0 && mode == Mode::Overwrite;
            let target = &mut self.target[start..];
            vectorized!({
                for (packed, row) in panel.0.iter_mut().zip(right.chunks_exact(columns)) {
                    simd::copy(&mut packed[..width], &row[start..]);
                }
                for (row, &word) in words[first_row..][..rows].iter().enumerate() {
                    left.prefetch_ahead(factors, row);
                    simd::prefetch(target, (row + 2) * columns, WIDTH);
                    if word == 0 && !overwrites {
                        continue;
                    }
                    let factors = (&factors[row * left.row_stride..], left.step_stride);
                    let sums = &mut target[row * columns..][..width];
                    match <&mut [f32; WIDTH]>::try_from(&mut *sums) {
                        Ok(sums) => panel.add_rows(word, factors, sums, overwrites),
                        Err(_) => {
                            let mut padded = [0.0; WIDTH];
                            padded[..width].copy_from_slice(sums);
                            panel.add_rows(word, factors, &mut padded, overwrites);
                            sums.copy_from_slice(&padded[..width]);
                        }
                    }
                }
            });
        }
    }
}

impl Left<'_> {
    /// Asks for the part of a block that the rows soon after `row` need.
    #[inline(always)]
    fn prefetch_ahead(&self, block: &[f32], row: usize) {
        if self.step_stride == 1 {
            simd::prefetch(block, (row + 2) * self.row_stride, DEPTH);
        } else {
            // A line of each column serves `LINE` rows, so each row asks for its share of the next.
            for step in 0..DEPTH / LINE {
                let step = row % LINE * (DEPTH / LINE) + step;
                simd::prefetch(block, step * self.step_stride + row / LINE * LINE + LINE, 1);
            }
        }
    }
}

impl<const WIDTH: usize> Panel<WIDTH> {
    /// Adds to `target` the rows whose bits are set in `word`, each times its factor.
    #[inline(always)]
    fn add_rows(
        &self,
        mut word: u64,
        (factors, stride): (&[f32], usize),
        target: &mut [f32; WIDTH],
        overwrites: bool,
    ) {
        let mut sums = if overwrites { [0.0; WIDTH] } else { *target };
        while word != 0 {
            let step = word.trailing_zeros() as usize;
            let (factor, row) = (factors[step * stride], &self.0[step]);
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

    /// Small whole numbers, whose sums are exact in any order. One in `sparsity` is not zero.
    fn whole_numbers(rows: usize, columns: usize, sparsity: usize) -> Array2<f32> {
        Array2::from_shape_fn((rows, columns), |(i, j)| {
            let value = ((i * 31 + j * j * 7) % 23) as f32 - 11.5;
            if (i * 5 + j + i * j / 3).is_multiple_of(sparsity) && i != 1 {
                2.0 * value
            } else {
                0.0
            }
        })
    }

    fn check(left: ArrayView2<'_, f32>, columns: usize, mode: Mode) {
        let right = whole_numbers(left.ncols(), columns, 1);
        for lines in [NARROW_LINES, WIDE_LINES] {
            let (mut actual, mut expected) =
                (whole_numbers(left.nrows(), columns, 1), left.dot(&right));
            match mode {
                Mode::Overwrite => actual.fill(f32::NAN),
                Mode::Add => expected += &actual,
            }
            assert!(try_with_panels(lines, left, right.view(), &mut actual.view_mut(), mode));
            assert_eq!(actual, expected, "{mode:?}, {:?} x {columns} by {lines}", left.dim());
        }
    }

    #[test]
    fn it_matches_ndarray_on_every_kind_of_edge() {
        if !simd::has_fused_multiply_add() {
            return eprintln!("skipped: this CPU has no fused multiply-add");
        }
        let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
        for (rows, depth) in [(1, 9), (7, 1), (5, DEPTH), (33, DEPTH + 1), (101, 2 * DEPTH + 37)] {
            for columns in [64, 65, 80, 96, 97, 112, 113, 128, 143, 144, 145, 200] {
                for mode in [Mode::Overwrite, Mode::Add] {
                    pool.install(|| check(whole_numbers(rows, depth, 3).view(), columns, mode));
                    pool.install(|| check(whole_numbers(depth, rows, 3).t(), columns, mode));
                }
            }
        }
    }

    #[test]
    fn a_left_operand_with_few_zeros_is_declined() {
        let (full, mut target) = (whole_numbers(64, 64, 1), Array2::zeros((64, 64)));
        assert!(!try_multiply(full.view(), full.view(), &mut target.view_mut(), Mode::Add));
    }
}
