//! Rows that are some columns of a wider array, and so start a *stride* apart.

/// The values from the start of the first row to the end of the last.
pub fn strided_len(rows: usize, width: usize, stride: usize) -> usize {
    rows.checked_sub(1).map_or(0, |last| last * stride + width)
}
