//! The element-by-element loop that most kernels share.
//!
//! Rows are short, and a compiler's own loop would spend most of a row of 17 on set-up and a scalar
//! remainder. Here a row is whole vectors of 16 and then at most one piece each of 8, 4, 2 and 1.

use super::hints::no_loop_vectorization;

/// Replaces the `i`th elements of `targets` with `rule` of them and of those of `sources`.
#[inline(always)]
pub(crate) fn update<T: Copy + Default, const TARGETS: usize, const SOURCES: usize>(
    mut targets: [&mut [T]; TARGETS],
    sources: [&[T]; SOURCES],
    rule: impl Fn([T; TARGETS], [T; SOURCES]) -> [T; TARGETS],
) {
    let len = targets[0].len();
    assert!(targets.iter().all(|target| target.len() == len), "slices differ in length");
    assert!(sources.iter().all(|source| source.len() == len), "slices differ in length");
    for vector in 0..len / 16 {
        piece::<T, TARGETS, SOURCES, 16>(&mut targets, sources, vector * 16, &rule);
        no_loop_vectorization();
    }
    if len & 8 != 0 {
        piece::<T, TARGETS, SOURCES, 8>(&mut targets, sources, len & !15, &rule);
    }
    if len & 4 != 0 {
        piece::<T, TARGETS, SOURCES, 4>(&mut targets, sources, len & !7, &rule);
    }
    if len & 2 != 0 {
        piece::<T, TARGETS, SOURCES, 2>(&mut targets, sources, len & !3, &rule);
    }
    if len & 1 != 0 {
        piece::<T, TARGETS, SOURCES, 1>(&mut targets, sources, len & !1, &rule);
    }
}

/// Loads everything before it stores anything, so that vectorising needs no proof about aliasing.
#[inline(always)]
fn piece<T: Copy + Default, const TARGETS: usize, const SOURCES: usize, const LANES: usize>(
    targets: &mut [&mut [T]; TARGETS],
    sources: [&[T]; SOURCES],
    start: usize,
    rule: &impl Fn([T; TARGETS], [T; SOURCES]) -> [T; TARGETS],
) {
    let mut operands = [[T::default(); LANES]; SOURCES];
    for (vector, source) in operands.iter_mut().zip(sources) {
        *vector = *source[start..].first_chunk().expect("the piece is in the slice");
    }
    let mut vectors = [[T::default(); LANES]; TARGETS];
    for (vector, target) in vectors.iter_mut().zip(targets.iter()) {
        *vector = *target[start..].first_chunk().expect("the piece is in the slice");
    }
    for lane in 0..LANES {
        let new = rule(lane_of(&vectors, lane), lane_of(&operands, lane));
        for (vector, new) in vectors.iter_mut().zip(new) {
            vector[lane] = new;
        }
    }
    for (target, vector) in targets.iter_mut().zip(vectors) {
        *target[start..].first_chunk_mut().expect("the piece is in the slice") = vector;
    }
}

#[inline(always)]
fn lane_of<T: Copy + Default, const N: usize, const LANES: usize>(
    vectors: &[[T; LANES]; N],
    lane: usize,
) -> [T; N] {
    let mut values = [T::default(); N];
    for (value, vector) in values.iter_mut().zip(vectors) {
        *value = vector[lane];
    }
    values
}

/// Like `array::map`, but certain to be inlined, and so to be compiled for the caller's level.
#[inline(always)]
pub(crate) fn map<From: Copy, To: Copy + Default, const LANES: usize>(
    values: [From; LANES],
    convert: impl Fn(From) -> To,
) -> [To; LANES] {
    let mut converted = [To::default(); LANES];
    for lane in 0..LANES {
        converted[lane] = convert(values[lane]);
    }
    converted
}

/// `target = source`, without the call that `copy_from_slice` makes.
#[inline(always)]
pub(crate) fn assign(target: &mut [f32], source: &[f32]) {
    update([target], [source], |_, source| source);
}

/// `target += source`.
#[inline(always)]
pub(crate) fn add(target: &mut [f32], source: &[f32]) {
    update([target], [source], |[sum], [value]| [sum + value]);
}

/// `target += factor * source`.
#[inline(always)]
pub(crate) fn add_scaled(target: &mut [f32], source: &[f32], factor: f32) {
    update([target], [source], |[sum], [value]| [sum + factor * value]);
}

/// The sum of the products, in an order that depends on the length alone.
#[inline(always)]
pub(crate) fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    let (left, left_rest) = left.as_chunks::<16>();
    let (right, right_rest) = right.as_chunks::<16>();
    for (left, right) in left.iter().zip(right) {
        update([&mut sums], [left, right], |[sum], [left, right]| [sum + left * right]);
    }
    left_rest.iter().zip(right_rest).fold(total(sums), |sum, (left, right)| sum + left * right)
}

/// Adds up a power of two of lanes by halves, which takes fewer steps than one after another.
#[inline(always)]
pub(crate) fn total<const LANES: usize>(mut lanes: [f32; LANES]) -> f32 {
    let mut half = LANES / 2;
    while half > 0 {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
        half /= 2;
    }
    lanes.first().copied().unwrap_or(0.0)
}
