//! What a fully connected layer does besides its products. Matrices are row-major, and have columns.

use crate::simd::{add, assign, dispatch, dispatch_dim, dot, update};

/// Replaces negative values with 0. Unlike `max`, it keeps a NaN, which thus reaches the loss.
pub fn relu(values: &mut [f32]) {
    dispatch!(move |_| update([values], [], |[sum], []| [if sum < 0.0 { 0.0 } else { sum }]));
}

/// Zeroes the gradients of those `outputs` of a ReLU that are not positive.
pub fn relu_backward(outputs: &[f32], gradients: &mut [f32]) {
    let rule =
        |[gradient]: [f32; 1], [output]: [f32; 1]| [if output <= 0.0 { 0.0 } else { gradient }];
    dispatch!(move |_| update([gradients], [outputs], rule));
}

/// `out = rows · weights + bias`, for which a matrix product would use one lane of each vector.
pub fn dot_rows(rows: &[f32], weights: &[f32], bias: f32, out: &mut [f32]) {
    dispatch_dim!(weights.len(), move |width| {
        for (row, out) in rows.chunks_exact(width).zip(out) {
            *out = bias + dot(row, &weights[..width]);
        }
    });
}

/// Sets each row of `out` to `row`.
pub fn fill_rows(row: &[f32], out: &mut [f32]) {
    dispatch_dim!(row.len(), move |width| {
        for out in out.chunks_exact_mut(width) {
            assign(out, row);
        }
    });
}

/// Adds each of `rows` to `sum`, in order.
pub fn sum_rows(rows: &[f32], sum: &mut [f32]) {
    dispatch_dim!(sum.len(), move |width| {
        for row in rows.chunks_exact(width) {
            add(sum, row);
        }
    });
}

/// Adds row `i` of `rows` to row `groups[i]` of `sums`. Unlike [`scatter_add`](crate::scatter_add)
/// it prefetches nothing, since these sums stay in the cache.
pub fn add_to_groups(rows: &[f32], width: usize, groups: &[u32], sums: &mut [f32]) {
    dispatch_dim!(width, move |width| {
        for (&group, row) in groups.iter().zip(rows.chunks_exact(width)) {
            add(&mut sums[group as usize * width..][..width], row);
        }
    });
}

/// Sets row `i` of `out` to `bias` plus, for each `(groups, rows)` of `fields`, row `groups[i]`.
pub fn sum_groups<'a>(bias: &[f32], fields: &[(&[u32], &'a [f32])], out: &mut [f32]) {
    // Four at a time, because storing the running sum costs more than adding to it.
    let (fours, rest) = fields.as_chunks::<4>();
    dispatch_dim!(bias.len(), move |width| {
        for (example, out) in out.chunks_exact_mut(width).enumerate() {
            let row = |(groups, rows): (&[u32], &'a [f32])| {
                &rows[groups[example] as usize * width..][..width]
            };
            assign(out, bias);
            for &[a, b, c, d] in fours {
                let rows = [row(a), row(b), row(c), row(d)];
                update([out], rows, |[sum], [a, b, c, d]| [sum + ((a + b) + (c + d))]);
            }
            for &field in rest {
                add(out, row(field));
            }
        }
    });
}

/// Adds those rows to row `i` of `out` one by one, so that the bits do not depend on how a list of
/// fields is cut into calls.
pub fn add_groups<'a>(fields: &[(&[u32], &'a [f32])], width: usize, out: &mut [f32]) {
    let (fours, rest) = fields.as_chunks::<4>();
    dispatch_dim!(width, move |width| {
        for (example, out) in out.chunks_exact_mut(width).enumerate() {
            let row = |(groups, rows): (&[u32], &'a [f32])| {
                &rows[groups[example] as usize * width..][..width]
            };
            for &[a, b, c, d] in fours {
                let rows = [row(a), row(b), row(c), row(d)];
                update([out], rows, |[sum], [a, b, c, d]| [sum + a + b + c + d]);
            }
            for &field in rest {
                add(out, row(field));
            }
        }
    });
}
