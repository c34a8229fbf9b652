//! Seeded inputs that lean towards the awkward, and comparisons of results.

use std::ops::{Deref, DerefMut};

use rowferry_kernels::{at_each_simd_level, mix64, simd_level};

const SPECIAL: [f32; 10] = [
    f32::NAN,
    f32::INFINITY,
    f32::NEG_INFINITY,
    0.0,
    -0.0,
    f32::MAX,
    f32::MIN_POSITIVE,
    1e-42,
    65520.0,
    -6e-8,
];

/// Runs `check` with the seeds `0..cases`, at each SIMD level.
pub fn at_each_level(cases: u64, check: impl Fn(&mut Inputs)) {
    at_each_simd_level(|| {
        for seed in 0..cases {
            check(&mut Inputs::new(seed));
        }
    });
}

pub struct Inputs {
    seed: u64,
    drawn: u64,
}

impl Inputs {
    pub fn new(seed: u64) -> Self {
        Self { seed, drawn: 0 }
    }

    pub fn bits(&mut self) -> u64 {
        self.drawn += 1;
        mix64(self.seed << 32 | self.drawn)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Half of the time, a width with a path of its own.
    pub fn width(&mut self) -> usize {
        if self.below(2) == 0 { self.pick(&[0, 1, 16, 17, 64]) } else { self.below(70) }
    }

    /// Uses the whole mantissa, so that a change in the order of operations shows.
    pub fn ordinary(&mut self) -> f32 {
        self.bits() as i32 as f32 / (1 << 29) as f32
    }

    pub fn float(&mut self) -> f32 {
        if self.below(16) == 0 { self.pick(&SPECIAL) } else { self.ordinary() }
    }

    pub fn floats(&mut self, len: usize) -> Unaligned<f32> {
        self.unaligned(len, Self::float)
    }

    pub fn unaligned<T>(&mut self, len: usize, draw: impl Fn(&mut Self) -> T) -> Unaligned<T> {
        let start = self.below(16);
        Unaligned { padded: (0..start + len).map(|_| draw(self)).collect(), start }
    }

    /// Bit for bit, except that any NaN matches any other.
    #[track_caller]
    pub fn assert_same<T: Copy + Into<f64>>(&self, found: &[T], expected: &[T]) {
        assert_eq!(found.len(), expected.len());
        for (at, (&found, &expected)) in found.iter().zip(expected).enumerate() {
            let found: f64 = found.into();
            let expected: f64 = expected.into();
            assert!(
                found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(),
                "{}, seed {}, value {at}: found {found:e}, expected {expected:e}",
                simd_level(),
                self.seed,
            );
        }
    }
}

/// A slice that starts anywhere in a cache line.
#[derive(Clone)]
pub struct Unaligned<T> {
    padded: Vec<T>,
    start: usize,
}

impl<T> Deref for Unaligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.padded[self.start..]
    }
}

impl<T> DerefMut for Unaligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.padded[self.start..]
    }
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    let close = found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-5);
    assert!(close, "found {found:?}, expected {expected:?}");
}
