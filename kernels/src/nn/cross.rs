//! What a cross layer does besides its product: `output = first * mixed + input`, element by element.

use crate::simd::{dispatch, update};

pub fn cross_forward(first: &[f32], mixed: &[f32], input: &[f32], output: &mut [f32]) {
    dispatch!(move |_| {
        update([output], [first, mixed, input], |_, [first, mixed, input]| [first * mixed + input])
    });
}

/// Given the `deltas` of the output, adds to `first_deltas`, and replaces `mixed` with its deltas.
pub fn cross_backward(first: &[f32], deltas: &[f32], mixed: &mut [f32], first_deltas: &mut [f32]) {
    dispatch!(move |_| {
        update([mixed, first_deltas], [first, deltas], |[mixed, sum], [first, delta]| {
            [delta * first, sum + delta * mixed]
        })
    });
}
