//! Changes of precision and scale, and the check for values that are not finite.

use bytemuck::Pod;
use half::{bf16, f16};
use rowferry_tensor::DType;

use crate::simd::{Simd, dispatch};

/// Values converted in one go: a vector of the widest kind.
const LANES: usize = 16;

/// Rounds `values` to `F16` or `BF16`, to nearest with ties to even. `out` is aligned to 2.
pub fn narrow(dtype: DType, values: &[f32], out: &mut [u8]) {
    match dtype {
        DType::F16 => in_vectors::<f32, f16>(
            values,
            cast_mut(out),
            #[inline(always)]
            |simd, wide| simd.narrow_f16(wide),
        ),
        DType::BF16 => each(values, cast_mut(out), narrow_bf16),
        _ => panic!("can narrow to f16 or bf16, but not to {dtype}"),
    }
}

/// Converts `F16` or `BF16` `values`, aligned to 2, exactly.
pub fn widen(dtype: DType, values: &[u8], out: &mut [f32]) {
    match dtype {
        DType::F16 => in_vectors::<f16, f32>(
            cast(values),
            out,
            #[inline(always)]
            |simd, narrow| simd.widen_f16(narrow),
        ),
        DType::BF16 => each(cast(values), out, widen_bf16),
        _ => panic!("can widen f16 or bf16, but not {dtype}"),
    }
}

pub fn scale(values: &mut [f32], factor: f32) {
    dispatch!(move |_| {
        for value in values {
            *value *= factor;
        }
    });
}

/// The largest distance from 0, or NaN if there is one.
pub fn largest_magnitude(values: &[f32]) -> f32 {
    dispatch!(move |_| {
        let mut largest = 0;
        for value in values {
            largest = largest.max(value.abs().to_bits() as i32);
        }
        f32::from_bits(largest as u32)
    })
}

/// The position of the first NaN or infinity.
pub fn first_non_finite(values: &[f32]) -> Option<usize> {
    first_beyond(values, f32::MAX)
}

/// The position of the first value that is NaN or farther from 0 than `limit`.
pub fn first_beyond(values: &[f32], limit: f32) -> Option<usize> {
    // A search that may stop at any value does not vectorise, so it goes a block at a time.
    const BLOCK: usize = 1024;
    for (number, block) in values.chunks(BLOCK).enumerate() {
        if largest_magnitude(block).to_bits() as i32 > limit.to_bits() as i32 {
            let at = block.iter().position(|value| value.is_nan() || value.abs() > limit)?;
            return Some(number * BLOCK + at);
        }
    }
    None
}

#[inline(always)]
pub(crate) fn widen_bf16(narrow: bf16) -> f32 {
    f32::from_bits(u32::from(narrow.to_bits()) << 16)
}

#[inline(always)]
pub(crate) fn narrow_bf16(wide: f32) -> bf16 {
    const QUIET: u32 = 1 << 22;
    let bits = wide.to_bits();
    // Just under half a unit, and the rest of that half if the kept part is odd.
    let rounded = bits.wrapping_add(0x7FFF + ((bits >> 16) & 1));
    let bits = if wide.is_nan() { bits | QUIET } else { rounded };
    bf16::from_bits((bits >> 16) as u16)
}

fn each<From: Copy, To>(values: &[From], out: &mut [To], convert: impl Fn(From) -> To) {
    assert_eq!(values.len(), out.len(), "input and output differ in their number of values");
    dispatch!(move |_| {
        for (out, &value) in out.iter_mut().zip(values) {
            *out = convert(value);
        }
    });
}

fn in_vectors<From: Pod, To: Pod>(
    values: &[From],
    out: &mut [To],
    vector: impl Fn(Simd, [From; LANES]) -> [To; LANES],
) {
    assert_eq!(values.len(), out.len(), "input and output differ in their number of values");
    dispatch!(move |simd| {
        let (vectors, rest) = values.as_chunks();
        let (out_vectors, out_rest) = out.as_chunks_mut();
        for (out, &values) in out_vectors.iter_mut().zip(vectors) {
            *out = vector(simd, values);
        }
        let mut padded = [From::zeroed(); LANES];
        padded[..rest.len()].copy_from_slice(rest);
        out_rest.copy_from_slice(&vector(simd, padded)[..rest.len()]);
    });
}

// An empty byte slice usually points at address 1, which a plain cast refuses as misaligned.
fn cast<T: Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

fn cast_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}
