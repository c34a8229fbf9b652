//! The value of a row that has never been updated.
//!
//! It is a function of (table key, id, column) alone, so any shard computes it without storing it.
//! Saved models rely on it for the ids they never saw: what follows is a stored format.
//!
//! # Random bits
//! Integer arithmetic wraps, and `mix64` is [`mix64`].
//!
//! ```text
//! key  = mix64(mix64(id + 0x9E3779B97F4A7C15) ^ table_key)              64 bits
//! a    = (the low half of key) + column * 0x9E3779B9                    32 bits from here on
//! b    = (a ^ (a >> 16)) * 0x21F0AAAD
//! c    = ((b ^ (b >> 15)) + (the high half of key)) * 0x735A2D97
//! bits = c ^ (c >> 15)
//! ```
//!
//! # Values
//! Each operation is one IEEE 754 `f32` operation, rounded to nearest, in the order written.
//! Polynomials are evaluated by Horner's rule. Nothing comes from a maths library.
//!
//! ```text
//! uniform = min(low + (high - low) * ((bits >> 8) * 2^-24), high)
//!
//! x       = (((bits as i32) >> 7) | 1) * 2^-24                          in (-1, 1)
//! q       = (1 - x) * (1 + x) = (1 + f) * 2^e                           f in [0, 1), e whole
//! s       = sqrt((1 - e) - f * LOG2(f))                                 sqrt(1 - log2 q)
//! normal  = mean + std * (x * QUANTILE(s))
//! ```
//!
//! `LOG2` and `QUANTILE` are the polynomials below. `x * QUANTILE(s)` is the standard normal's
//! quantile at `(1 + x) / 2` to within 0.0005, and reaches 5.4 standard deviations either way.

use super::hash::mix64;
use crate::simd::{dispatch, dispatch_rows, map, update};

/// A minimax fit of `log2(1 + f) / f`, constant term first.
const LOG2: [f32; 5] = [1.4419652, -0.70965916, 0.41758358, -0.19625364, 0.046378154];

/// A minimax fit of the quantile divided by `x`, constant term first. In terms of `s`, one
/// polynomial serves both centre and tails, so no lane has to branch.
pub const QUANTILE: [f32; 7] =
    [0.8299083, 0.7029689, -0.7298848, 0.61237884, -0.18610154, 0.025828132, -0.0013762554];

const TWO_TO_MINUS_24: f32 = 1.0 / (1 << 24) as f32;

/// Rows whose bits are drawn before they are shaped: few enough to stay in the nearest cache.
const BLOCK_ROWS: usize = 64;

/// Values shaped together. Each step waits for the one before, so one vector would leave the CPU
/// idle; this is several. A full block is a whole number of these at any width.
const LANES: usize = BLOCK_ROWS;

/// What the values of new rows are drawn from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    Constant(f32),
    Uniform { low: f32, high: f32 },
    Normal { mean: f32, std: f32 },
}

/// Writes the initial row of `ids[i]` to row `i` of `out`.
pub fn initial_rows(
    distribution: Distribution,
    table_key: u64,
    ids: &[u64],
    width: usize,
    out: &mut [f32],
) {
    assert_eq!(out.len(), ids.len() * width, "`out` needs one row for each id");
    match distribution {
        Distribution::Constant(value) => out.fill(value),
        Distribution::Uniform { low, high } => draw(
            table_key,
            ids,
            width,
            out,
            #[inline(always)]
            move |bits| map(bits, |bits| uniform(bits, low, high)),
        ),
        Distribution::Normal { mean, std } => draw(
            table_key,
            ids,
            width,
            out,
            #[inline(always)]
            move |bits| map(standard_normals(bits), |z| mean + std * z),
        ),
    }
}

/// Bits are drawn row by row, but `shape` runs over whole blocks, in full vectors at any width.
fn draw(
    table_key: u64,
    ids: &[u64],
    width: usize,
    out: &mut [f32],
    shape: impl Fn([u32; LANES]) -> [f32; LANES] + Copy,
) {
    let steps: Vec<u32> =
        (0..width).map(|column| (column as u32).wrapping_mul(0x9E37_79B9)).collect();
    if out.is_empty() {
        return;
    }
    for (out, ids) in out.chunks_mut(BLOCK_ROWS * width).zip(ids.chunks(BLOCK_ROWS)) {
        random_bits(table_key, ids, &steps, bytemuck::cast_slice_mut(out));
        dispatch!(move |_| {
            for values in out.chunks_mut(LANES) {
                let mut padded = [0.0; LANES];
                let short = values.len() < LANES;
                if short {
                    padded[..values.len()].copy_from_slice(values);
                }
                let whole = values.first_chunk_mut().unwrap_or(&mut padded);
                *whole = shape(map(*whole, f32::to_bits));
                if short {
                    values.copy_from_slice(&padded[..values.len()]);
                }
            }
        });
    }
}

/// Fills at most `BLOCK_ROWS` rows. `steps` has what each column adds to its row's key.
fn random_bits(table_key: u64, ids: &[u64], steps: &[u32], out: &mut [u32]) {
    dispatch_rows!(steps.len(), move |width| {
        let mut keys = [0; BLOCK_ROWS];
        for (key, id) in keys.iter_mut().zip(ids) {
            *key = mix64(mix64(id.wrapping_add(0x9E37_79B9_7F4A_7C15)) ^ table_key);
        }
        for (row, &key) in out.chunks_exact_mut(width).zip(&keys) {
            // Left alone, the compiler vectorises down the columns, with slow scatters.
            let key = if width > 1 { std::hint::black_box(key) } else { key };
            update(
                [row],
                [&steps[..width]],
                #[inline(always)]
                |_, [step]| {
                    let a = (key as u32).wrapping_add(step);
                    let b = (a ^ (a >> 16)).wrapping_mul(0x21F0_AAAD);
                    let c =
                        (b ^ (b >> 15)).wrapping_add((key >> 32) as u32).wrapping_mul(0x735A_2D97);
                    [c ^ (c >> 15)]
                },
            );
        }
    });
}

#[inline(always)]
fn uniform(bits: u32, low: f32, high: f32) -> f32 {
    let value = low + (high - low) * ((bits >> 8) as i32 as f32 * TWO_TO_MINUS_24);
    if value > high { high } else { value }
}

#[inline(always)]
fn standard_normals(bits: [u32; LANES]) -> [f32; LANES] {
    const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
    const EXPONENT_BIAS: i32 = f32::MAX_EXP - 1;

    let x = map(bits, |bits| ((bits as i32 >> 7) | 1) as f32 * TWO_TO_MINUS_24);
    let q = map(x, |x| ((1.0 - x) * (1.0 + x)).to_bits());
    let f = map(q, |q| f32::from_bits(q & ((1 << FRACTION_BITS) - 1) | 1f32.to_bits()) - 1.0);
    let mut s = horner(LOG2, &f);
    for lane in 0..LANES {
        let one_minus_e = (1 + EXPONENT_BIAS).wrapping_sub((q[lane] >> FRACTION_BITS) as i32);
        s[lane] = (one_minus_e as f32 - f[lane] * s[lane]).sqrt();
    }
    let mut normals = horner(QUANTILE, &s);
    for lane in 0..LANES {
        normals[lane] *= x[lane];
    }
    normals
}

#[inline(always)]
fn horner<const TERMS: usize>(coefficients: [f32; TERMS], x: &[f32; LANES]) -> [f32; LANES] {
    let mut sums = [coefficients[TERMS - 1]; LANES];
    for power in (0..TERMS - 1).rev() {
        for lane in 0..LANES {
            sums[lane] = sums[lane] * x[lane] + coefficients[power];
        }
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normals_are_the_true_quantiles_from_centre_to_tail() {
        // From Python's `statistics.NormalDist().inv_cdf`.
        let quantiles = [
            (0x0000_0000, 0.0),
            (0x1000_0000, 0.15731),
            (0x4000_0000, 0.67449),
            (0x7000_0000, 1.53412),
            (0x7F00_0000, 2.66007),
            (0x7FF0_0000, 3.48714),
            (0x7FFF_0000, 4.17001),
            (0x7FFF_F000, 4.7694),
            (0x7FFF_FFFF, 5.41998),
        ];
        for (bits, expected) in quantiles {
            let found = standard_normals([bits; LANES])[0];
            assert!((found - expected).abs() < 5e-4, "{bits:#x}: {found}, expected {expected}");
            assert_eq!(standard_normals([!bits; LANES])[0], -found);
        }
    }
}
