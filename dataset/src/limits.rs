//! The bounds on the input, which the readers check and the errors quote.

pub(crate) const MAX_ROW_BYTES: usize = 1 << 20;
pub(crate) const MAX_COLUMNS: usize = 4096;
/// Sums of many such weights stay finite in f32.
pub(crate) const MAX_WEIGHT: f64 = 1e15;
