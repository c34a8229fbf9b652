//! The element-by-element loop that row kernels and optimizers share.
//!
//! Rows are short, and a compiler's own loop would spend most of a row of 17 on set-up and a scalar
//! remainder. Here a row is whole vectors of 16 and then at most one piece each of 8, 4, 2 and 1.

/// Replaces the `i`th elements of `targets` with `rule(those elements, source[i])`.
#[inline(always)]
pub(crate) fn update<T: Copy, const TARGETS: usize>(
    mut targets: [&mut [T]; TARGETS],
    source: &[T],
    rule: impl Fn([T; TARGETS], T) -> [T; TARGETS],
) {
    let len = source.len();
    assert!(targets.iter().all(|target| target.len() == len), "slices differ in length");
    for vector in 0..len / 16 {
        piece::<T, TARGETS, 16>(&mut targets, source, vector * 16, &rule);
    }
    if len & 8 != 0 {
        piece::<T, TARGETS, 8>(&mut targets, source, len & !15, &rule);
    }
    if len & 4 != 0 {
        piece::<T, TARGETS, 4>(&mut targets, source, len & !7, &rule);
    }
    if len & 2 != 0 {
        piece::<T, TARGETS, 2>(&mut targets, source, len & !3, &rule);
    }
    if len & 1 != 0 {
        piece::<T, TARGETS, 1>(&mut targets, source, len & !1, &rule);
    }
}

/// Loads everything before it stores anything, so that vectorising needs no proof about aliasing.
#[inline(always)]
fn piece<T: Copy, const TARGETS: usize, const LANES: usize>(
    targets: &mut [&mut [T]; TARGETS],
    source: &[T],
    start: usize,
    rule: &impl Fn([T; TARGETS], T) -> [T; TARGETS],
) {
    let source: [T; LANES] = *source[start..].first_chunk().expect("the piece is in the slice");
    let mut vectors = [source; TARGETS];
    for (vector, target) in vectors.iter_mut().zip(targets.iter()) {
        *vector = *target[start..].first_chunk().expect("the piece is in the slice");
    }
    for lane in 0..LANES {
        let mut old = [source[lane]; TARGETS];
        for (old, vector) in old.iter_mut().zip(&vectors) {
            *old = vector[lane];
        }
        for (vector, new) in vectors.iter_mut().zip(rule(old, source[lane])) {
            vector[lane] = new;
        }
    }
    for (target, vector) in targets.iter_mut().zip(vectors) {
        *target[start..].first_chunk_mut().expect("the piece is in the slice") = vector;
    }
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

/// `target += factor * source`.
#[inline(always)]
pub(crate) fn add_scaled(target: &mut [f32], source: &[f32], factor: f32) {
    update(
        [target],
        source,
        #[inline(always)]
        |[sum], value| [sum + factor * value],
    );
}

/// Runs `kernel(width)` under [`dispatch`](crate::simd::dispatch). For the usual widths the argument
/// is a constant, so that a row becomes straight-line code.
#[inline(always)]
pub(crate) fn dispatch_rows(width: usize, kernel: impl FnOnce(usize)) {
    crate::simd::dispatch(
        #[inline(always)]
        |_| match width {
            1 => kernel(1),
            16 => kernel(16),
            17 => kernel(17),
            64 => kernel(64),
            _ => kernel(width),
        },
    );
}
