//! How well rows match a query.

use crate::simd::{dispatch_rows, dot};

/// Writes each row's dot product with `query`, or their cosine, which is 0 for a vector of zeros.
pub fn score_rows(query: &[f32], rows: &[f32], is_cosine: bool, scores: &mut [f32]) {
    assert_eq!(rows.len(), scores.len() * query.len(), "`scores` needs one place for each row");
    dispatch_rows!(query.len(), move |width| {
        let query = &query[..width];
        let length = dot(query, query).sqrt();
        for (score, row) in scores.iter_mut().zip(rows.chunks_exact(width)) {
            *score = dot(query, row);
            if is_cosine && *score != 0.0 {
                *score /= (length * dot(row, row).sqrt()).max(f32::MIN_POSITIVE);
            }
        }
    });
}
