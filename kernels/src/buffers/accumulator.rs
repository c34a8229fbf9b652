//! What each element type is combined in, and how.

use bytemuck::Pod;
use half::{bf16, f16};

use super::convert::{narrow_bf16, widen_bf16};
use crate::simd::{Simd, map};

/// An element as it lies in memory.
pub(super) trait Stored: Pod {
    /// The type that it is combined in.
    type Wide: Copy;

    fn widen<const N: usize>(simd: Simd, values: [Self; N]) -> [Self::Wide; N];
    fn narrow<const N: usize>(simd: Simd, values: [Self::Wide; N]) -> [Self; N];
}

macro_rules! stored {
    ($stored:ty as $wide:ty, |$simd:pat_param, $values:ident| $widen:expr, $narrow:expr) => {
        impl Stored for $stored {
            type Wide = $wide;

            #[inline(always)]
            fn widen<const N: usize>($simd: Simd, $values: [Self; N]) -> [$wide; N] {
                $widen
            }

            #[inline(always)]
            fn narrow<const N: usize>($simd: Simd, $values: [$wide; N]) -> [Self; N] {
                $narrow
            }
        }
    };
}
stored!(f32 as f32, |_, values| values, values);
stored!(f64 as f64, |_, values| values, values);
stored!(i32 as i32, |_, values| values, values);
stored!(i64 as i64, |_, values| values, values);
stored!(f16 as f32, |simd, values| simd.widen_f16(values), simd.narrow_f16(values));
stored!(bf16 as f32, |_, values| map(values, widen_bf16), map(values, narrow_bf16));
stored!(u8 as u8, |_, values| values, values);

/// A type that numbers are combined in. Each constant changes nothing under its operation.
pub(super) trait Accumulator: Copy {
    const ZERO: Self;
    const ONE: Self;
    const LEAST: Self;
    const GREATEST: Self;

    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
    fn divide<const N: usize>(sums: &mut [Self; N], count: usize);
}

macro_rules! float_accumulators {
    ($($float:ty),*) => {$(
        impl Accumulator for $float {
            // 0.0 + -0.0 is 0.0, so only the negative zero leaves every value as it is.
            const ZERO: Self = -0.0;
            const ONE: Self = 1.0;
            const LEAST: Self = Self::NEG_INFINITY;
            const GREATEST: Self = Self::INFINITY;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                if (other < self) | other.is_nan() { other } else { self }
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                if (other > self) | other.is_nan() { other } else { self }
            }

            #[inline(always)]
            fn divide<const N: usize>(sums: &mut [Self; N], count: usize) {
                // This reciprocal is exact, so the faster multiplication gives the same bits.
                if count.is_power_of_two() {
                    for sum in sums {
                        *sum *= 1.0 / count as Self;
                    }
                } else {
                    for sum in sums {
                        *sum /= count as Self;
                    }
                }
            }
        }
    )*};
}
float_accumulators!(f32, f64);

macro_rules! integer_accumulators {
    ($($integer:ty),*) => {$(
        impl Accumulator for $integer {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LEAST: Self = Self::MIN;
            const GREATEST: Self = Self::MAX;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }

            // No level divides integers in vectors, so one copy serves them all.
            #[inline(never)]
            fn divide<const N: usize>(sums: &mut [Self; N], count: usize) {
                for sum in sums {
                    *sum /= count as Self;
                }
            }
        }
    )*};
}
integer_accumulators!(i32, i64);
