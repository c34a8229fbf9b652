//! The tokens of models of version 1, which keep their ids.

use std::io::Write;

use super::number::DecimalMark;
use super::spelling::{Misfit, is_any_of};

const MISSING: [&str; 8] = ["", "NA", "N/A", "#N/A", "null", "None", "\\N", "?"];

/// sign(x) · floor(ln(1 + |x|)²), or `None` if the number is missing. The infinities saturate.
pub(super) fn bucket(text: &[u8], mark: DecimalMark) -> Result<Option<i64>, Misfit> {
    match mark.parse(text) {
        Some(x) if !x.is_nan() => {
            let log = x.abs().ln_1p();
            Ok(Some((log * log).copysign(x) as i64))
        }
        None if !is_any_of(text, &MISSING) => Err(Misfit::Number),
        _ => Ok(None),
    }
}

/// The text that stands for one of libSVM's features.
pub(crate) fn write_feature_token(index: &[u8], value: f64, out: &mut Vec<u8>) {
    out.extend(index);
    if value != 1.0 {
        let sign = if value < 0.0 { '-' } else { '+' };
        let bucket = (2.0 * value.abs().log2()).floor() as i32;
        let _ = write!(out, ":{sign}:{bucket}");
    }
}
