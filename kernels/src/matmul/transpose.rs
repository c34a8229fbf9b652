//! The transpose, in squares of one cache line by one.

use ndarray::{ArrayView2, Axis};
use wide::f32x4;

use crate::simd::{dispatch, prefetch_lines};

/// Values in a cache line.
const LINE: usize = 16;

type Square = [[f32; LINE]; LINE];

/// Writes the transpose of `source`, each of whose rows lies in one piece, to `target`.
pub fn transpose(source: ArrayView2<'_, f32>, target: &mut [f32]) {
    let (height, width) = source.dim();
    if source.is_empty() {
        return;
    }
    let row =
        |number| source.index_axis_move(Axis(0), number).to_slice().expect("a row is in one piece");
    let rows: Vec<&[f32]> = (0..height).map(row).collect();
    let (bands, _) = rows.as_chunks::<LINE>();
    dispatch!(|simd| {
        // Writing lines costs more than reading them, so the target is the one that goes in order.
        for (left, targets) in (0..).step_by(LINE).zip(target.chunks_exact_mut(LINE * height)) {
            for (top, band) in (0..).step_by(LINE).zip(bands) {
                let mut square = [[0.0; LINE]; LINE];
                for (line, row) in square.iter_mut().zip(band) {
                    prefetch_lines(row, left + LINE, 1);
                    line.copy_from_slice(&row[left..][..LINE]);
                }
                match simd.has_avx512() {
                    // SAFETY: a `Simd` exists only for a level that this CPU has.
                    #[cfg(target_arch = "x86_64")]
                    true => unsafe { by_lines(&mut square) },
                    _ => by_fours(&mut square),
                }
                for (column, line) in square.iter().enumerate() {
                    prefetch_lines(targets, column * height + top + 2 * LINE, 1);
                    targets[column * height + top..][..LINE].copy_from_slice(line);
                }
            }
        }
    });
    for (column, target) in target.chunks_exact_mut(height).enumerate() {
        let done = if column < width / LINE * LINE { bands.len() * LINE } else { 0 };
        for (value, row) in target[done..].iter_mut().zip(&rows[done..]) {
            *value = row[column];
        }
    }
}

/// With vectors of four, which every CPU has.
#[inline(always)]
fn by_fours(square: &mut Square) {
    let source = *square;
    for top in (0..LINE).step_by(4) {
        for left in (0..LINE).step_by(4) {
            let load = |row: usize| f32x4::from(&source[top + row][left..][..4]);
            let columns = f32x4::transpose([load(0), load(1), load(2), load(3)]);
            for (column, values) in columns.iter().enumerate() {
                square[left + column][top..][..4].copy_from_slice(values.as_array());
            }
        }
    }
}

/// Interleaves each line with the one eight below it. Four such rounds make the transpose.
///
/// # Safety
/// The CPU must have AVX-512.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn by_lines(square: &mut Square) {
    use std::arch::x86_64::*;

    // SAFETY: the caller vouches for the instructions, and any bits are valid in both types.
    unsafe {
        let first = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let second = _mm512_add_epi32(first, _mm512_set1_epi32(8));
        let mut lines = std::mem::transmute::<Square, [__m512; LINE]>(*square);
        for _ in 0..LINE.ilog2() {
            let before = lines;
            for upper in 0..LINE / 2 {
                let lower = before[upper + LINE / 2];
                lines[2 * upper] = _mm512_permutex2var_ps(before[upper], first, lower);
                lines[2 * upper + 1] = _mm512_permutex2var_ps(before[upper], second, lower);
            }
        }
        *square = std::mem::transmute::<[__m512; LINE], Square>(lines);
    }
}
