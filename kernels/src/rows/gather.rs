//! Moves rows out of a table, and adds rows into one.

use crate::simd::{add_scaled, assign, dispatch_rows, prefetch_span};

/// In place of a row number: there is no such row, so leave this entry out.
pub const ABSENT: u32 = u32::MAX;

/// Enough rows in flight to hide a trip to memory.
pub(super) const PREFETCH_AHEAD: usize = 28;

/// Copies `source[index[i] * stride..][..width]` to row `i` of `out`. [`ABSENT`] leaves that row of
/// `out` as it is.
pub fn gather(source: &[f32], stride: usize, width: usize, index: &[u32], out: &mut [f32]) {
    assert_eq!(out.len(), index.len() * width, "`out` needs one row for each index");
    if !out.is_empty() {
        gather_strided((source, stride), width, index, (out, width));
    }
}

pub(crate) fn gather_strided(
    (source, stride): (&[f32], usize),
    width: usize,
    index: &[u32],
    (out, out_stride): (&mut [f32], usize),
) {
    dispatch_rows!(width, move |width| {
        for (at, (out, &row)) in out.chunks_mut(out_stride).zip(index).enumerate() {
            prefetch_ahead(source, stride, width, index, at);
            if out_stride != width {
                prefetch_span(out, PREFETCH_AHEAD * out_stride, width);
            }
            if row != ABSENT {
                assign(&mut out[..width], &source[row as usize * stride..][..width]);
            }
        }
    });
}

/// Copies row `i` of `values` to `out[index[i] * stride..][..width]`.
pub fn scatter(values: &[f32], width: usize, index: &[u32], stride: usize, out: &mut [f32]) {
    assert_eq!(values.len(), index.len() * width, "`values` needs one row for each index");
    if values.is_empty() {
        return;
    }
    dispatch_rows!(width, move |width| {
        for (row, &at) in values.chunks_exact(width).zip(index) {
            assign(&mut out[at as usize * stride..][..width], row);
        }
    });
}

/// Adds `factor` times row `i` of `values` to row `index[i]` of `out`, in order of `i`. [`ABSENT`]
/// is skipped.
pub fn scatter_add(values: &[f32], width: usize, index: &[u32], factor: f32, out: &mut [f32]) {
    assert_eq!(values.len(), index.len() * width, "`values` needs one row for each index");
    if !values.is_empty() {
        scatter_add_strided((values, width), width, index, factor, out);
    }
}

pub(crate) fn scatter_add_strided(
    (values, stride): (&[f32], usize),
    width: usize,
    index: &[u32],
    factor: f32,
    out: &mut [f32],
) {
    dispatch_rows!(width, move |width| {
        for (at, (own, &row)) in values.chunks(stride).zip(index).enumerate() {
            prefetch_ahead(out, width, width, index, at);
            if stride != width {
                prefetch_span(values, (at + PREFETCH_AHEAD) * stride, width);
            }
            if row != ABSENT {
                add_scaled(&mut out[row as usize * width..][..width], &own[..width], factor);
            }
        }
    });
}

/// Prefetches `len` values of the row that a walk through `index`, now `at` an entry, needs soon.
#[inline(always)]
pub(crate) fn prefetch_ahead(table: &[f32], stride: usize, len: usize, index: &[u32], at: usize) {
    if let Some(&row) = index.get(at + PREFETCH_AHEAD) {
        // An unmapped address would cost a page walk every time.
        let row = std::hint::select_unpredictable(row == ABSENT, 0, row);
        prefetch_span(table, row as usize * stride, len);
    }
}
