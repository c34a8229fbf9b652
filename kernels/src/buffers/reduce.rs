//! Combines equal-sized buffers element by element: the inner loop of a shared-memory allreduce.
//!
//! The work goes one *tile* at a time. A tile of every input is folded into registers and then
//! stored to every output, so each byte crosses the memory bus once in each direction.

use half::{bf16, f16};
use rowferry_tensor::{DType, ReduceOp};

use super::accumulator::{Accumulator, Stored};
use crate::simd::{Simd, dispatch, prefetch_ahead_in_stream};

/// The most bytes that a tile takes from one part.
const TILE_BYTES: usize = 256;

/// One buffer of a reduction, and what happens to it.
#[derive(Debug)]
pub enum Part<'a> {
    /// An input.
    Read(&'a [u8]),
    /// An input that the result replaces.
    Update(&'a mut [u8]),
    /// Receives the result. What it held is ignored.
    Write(&'a mut [u8]),
}

impl Part<'_> {
    #[inline(always)]
    fn input(&self) -> Option<&[u8]> {
        match self {
            Self::Read(bytes) => Some(bytes),
            Self::Update(bytes) => Some(bytes),
            Self::Write(_) => None,
        }
    }

    #[inline(always)]
    fn output(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Read(_) => None,
            Self::Update(bytes) | Self::Write(bytes) => Some(bytes),
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Read(bytes) => bytes.len(),
            Self::Update(bytes) | Self::Write(bytes) => bytes.len(),
        }
    }
}

/// How the inputs are combined.
#[derive(Clone, Copy, Debug)]
pub enum Reduction<'a> {
    /// By one operation, on at least one input.
    Plain(ReduceOp),
    /// `c0 * x0 + c1 * x1 + …` for float types, with one coefficient for each input. An input whose
    /// coefficient is 0 is not read, so it may hold NaN. If all are skipped, the result is 0.
    Weighted(&'a [f32]),
}

/// Each weight's share of the total, or all zeros if the total is 0.
///
/// Every route scales gradients by exactly these numbers, which is why routes agree bit for bit.
/// A lone rank's share is exactly 1, so it gets the result of plain single-process training.
pub fn shares(weights: &[f64]) -> Vec<f32> {
    let total: f64 = weights.iter().sum();
    weights.iter().map(|&weight| if total > 0.0 { (weight / total) as f32 } else { 0.0 }).collect()
}

/// Folds the inputs among `parts` in the order given, and stores the result in every output.
///
/// All parts hold the same number of whole elements. Nothing is allocated, and no other thread is
/// used. [`ReduceOp`] has the rules for each type; of equal inputs, `Min` and `Max` keep the first.
pub fn reduce(dtype: DType, reduction: Reduction<'_>, parts: &mut [Part<'_>]) {
    let len = parts.first().map_or(0, Part::len);
    assert!(parts.iter().all(|part| part.len() == len), "parts differ in length");
    assert!(len.is_multiple_of(dtype.size()), "{len} bytes are not whole values of {dtype}");
    let inputs = parts.iter().filter_map(Part::input).count();

    // Each tile is four of the widest registers: enough to outweigh the walk through `parts`.
    match reduction {
        Reduction::Plain(op) => {
            assert!(inputs > 0, "a {op} needs an input");
            match dtype {
                DType::F32 => plain::<f32, 64>(op, inputs, parts),
                DType::F64 => plain::<f64, 32>(op, inputs, parts),
                DType::I32 => plain::<i32, 64>(op, inputs, parts),
                DType::I64 => plain::<i64, 32>(op, inputs, parts),
                DType::F16 => plain::<f16, 64>(op, inputs, parts),
                DType::BF16 => plain::<bf16, 64>(op, inputs, parts),
                DType::Bool => logical(op, parts),
                _ => panic!("cannot reduce {dtype}"),
            }
        }
        Reduction::Weighted(coefficients) => {
            assert_eq!(coefficients.len(), inputs, "each input needs one coefficient");
            match dtype {
                DType::F32 => weighted::<f32, 64>(coefficients, parts),
                DType::F64 => weighted::<f64, 32>(coefficients, parts),
                DType::F16 => weighted::<f16, 64>(coefficients, parts),
                DType::BF16 => weighted::<bf16, 64>(coefficients, parts),
                _ => panic!("a weighted sum needs a float type, not {dtype}"),
            }
        }
    }
}

fn plain<T: Stored, const TILE: usize>(op: ReduceOp, inputs: usize, parts: &mut [Part<'_>])
where
    T::Wide: Accumulator,
{
    let all = |_| Some(());
    match op {
        ReduceOp::Sum => fold::<T, _, TILE>(parts, T::Wide::ZERO, all, |a, (), x| a.add(x), |_| {}),
        ReduceOp::Mean => fold::<T, _, TILE>(
            parts,
            T::Wide::ZERO,
            all,
            |a, (), x| a.add(x),
            #[inline(always)]
            move |sums| T::Wide::divide(sums, inputs),
        ),
        ReduceOp::Min => {
            fold::<T, _, TILE>(parts, T::Wide::GREATEST, all, |a, (), x| a.lesser(x), |_| {});
        }
        ReduceOp::Max => {
            fold::<T, _, TILE>(parts, T::Wide::LEAST, all, |a, (), x| a.greater(x), |_| {});
        }
        ReduceOp::Product => {
            fold::<T, _, TILE>(parts, T::Wide::ONE, all, |a, (), x| a.multiply(x), |_| {});
        }
        _ => panic!("cannot reduce by {op}"),
    }
}

/// Another process may have written the bytes, so anything but 0 counts as true.
fn logical(op: ReduceOp, parts: &mut [Part<'_>]) {
    let all = |_| Some(());
    match op {
        ReduceOp::Sum | ReduceOp::Max => {
            fold::<u8, _, 256>(parts, 0, all, |a, (), x| a | x.min(1), |_| {});
        }
        ReduceOp::Mean | ReduceOp::Min | ReduceOp::Product => {
            fold::<u8, _, 256>(parts, 1, all, |a, (), x| a.min(x), |_| {});
        }
        _ => panic!("cannot reduce by {op}"),
    }
}

fn weighted<T: Stored, const TILE: usize>(coefficients: &[f32], parts: &mut [Part<'_>])
where
    T::Wide: Accumulator + From<f32>,
{
    let none_count = coefficients.iter().all(|&coefficient| coefficient == 0.0);
    fold::<T, T::Wide, TILE>(
        parts,
        if none_count { 0.0.into() } else { T::Wide::ZERO },
        move |input| Some(coefficients[input]).filter(|&c| c != 0.0).map(T::Wide::from),
        |sum, coefficient, x| sum.add(coefficient.multiply(x)),
        |_| {},
    );
}

/// Starts each tile at `identity`, combines it with each input that has a `coefficient`, and lets
/// `finish` adjust it before it is stored.
fn fold<T: Stored, Coefficient: Copy, const TILE: usize>(
    parts: &mut [Part<'_>],
    identity: T::Wide,
    coefficient: impl Fn(usize) -> Option<Coefficient>,
    combine: impl Fn(T::Wide, Coefficient, T::Wide) -> T::Wide,
    finish: impl Fn(&mut [T::Wide; TILE]),
) {
    let len = parts.first().map_or(0, Part::len);
    dispatch!(move |simd| {
        match parts {
            // Two ranks. With the parts known, the walk through them compiles to nothing.
            [Part::Update(first), Part::Update(second)] => {
                let parts =
                    &mut [Part::Update(&mut first[..len]), Part::Update(&mut second[..len])];
                fold_tiles::<T, _, TILE>(simd, parts, len, identity, coefficient, combine, finish);
            }
            parts => {
                fold_tiles::<T, _, TILE>(simd, parts, len, identity, coefficient, combine, finish)
            }
        }
    });
}

#[inline(always)]
fn fold_tiles<T: Stored, Coefficient: Copy, const TILE: usize>(
    simd: Simd,
    parts: &mut [Part<'_>],
    len: usize,
    identity: T::Wide,
    coefficient: impl Fn(usize) -> Option<Coefficient>,
    combine: impl Fn(T::Wide, Coefficient, T::Wide) -> T::Wide,
    finish: impl Fn(&mut [T::Wide; TILE]),
) {
    let mut padded = [T::zeroed(); TILE];
    for start in (0..len).step_by(size_of::<[T; TILE]>()) {
        let mut tile = [identity; TILE];
        let mut input = 0;
        for part in parts.iter() {
            match part {
                Part::Read(bytes) => prefetch_ahead_in_stream::<TILE_BYTES>(bytes, start, false),
                Part::Update(bytes) | Part::Write(bytes) => {
                    prefetch_ahead_in_stream::<TILE_BYTES>(bytes, start, true)
                }
            }
            let Some(bytes) = part.input() else { continue };
            if let Some(coefficient) = coefficient(input) {
                let values = T::widen(simd, load(&bytes[start..], &mut padded));
                for lane in 0..TILE {
                    tile[lane] = combine(tile[lane], coefficient, values[lane]);
                }
            }
            input += 1;
        }
        finish(&mut tile);
        let result = T::narrow(simd, tile);
        for part in parts.iter_mut() {
            if let Some(bytes) = part.output() {
                store(result, &mut bytes[start..], &mut padded);
            }
        }
    }
}

/// The tile at the front of `bytes`. A short last tile goes through `padded`.
#[inline(always)]
fn load<Tile: bytemuck::Pod>(bytes: &[u8], padded: &mut Tile) -> Tile {
    let whole = if bytes.len() >= size_of::<Tile>() {
        bytes
    } else {
        copy_short(bytes, bytemuck::bytes_of_mut(padded));
        bytemuck::bytes_of(padded)
    };
    bytemuck::pod_read_unaligned(&whole[..size_of::<Tile>()])
}

#[inline(always)]
fn store<Tile: bytemuck::Pod>(tile: Tile, bytes: &mut [u8], padded: &mut Tile) {
    if let Some(whole) = bytes.get_mut(..size_of::<Tile>()) {
        whole.copy_from_slice(bytemuck::bytes_of(&tile));
    } else {
        *padded = tile;
        copy_short(bytemuck::bytes_of(padded), bytes);
    }
}

/// Cold, so that registers are saved around this call only when it is made.
#[cold]
#[inline(never)]
fn copy_short(from: &[u8], to: &mut [u8]) {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
}
