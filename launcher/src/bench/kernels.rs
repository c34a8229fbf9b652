//! `rowferry bench kernels`: each GPU kernel's bytes a second, beside a plain copy on the same GPU.

use std::time::Instant;

use anyhow::Result;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rowferry::{DType, Pooling};
use rowferry_kernels::Bagging;
use rowferry_kernels::cuda::{self, Allocation, CudaError, Index, Stream, Sums};
use serde::Serialize;

use super::{median, report};
use crate::arguments::BenchKernels;

const BAG: usize = 4;
const CALLS: usize = 5;
const SAMPLES: usize = 5;

#[derive(Serialize)]
struct Measurement {
    kernel: &'static str,
    /// Of the values read and written, without the indexes.
    gb_per_s: f64,
    share_of_copy: f64,
}

pub(crate) fn run(arguments: &BenchKernels) -> Result<u8> {
    let (stream, width) = (Stream::default_of(0)?, arguments.dim);
    let rows = (arguments.size.as_u64() as usize / (4 * width)).max(1).next_multiple_of(BAG);
    anyhow::ensure!(rows <= 1 << 30, "that is {rows} rows, and the most is 2^30; lower --size");
    let bytes = 4 * rows * width;
    let (source, target) = (Allocation::new(stream, bytes)?, Allocation::new(stream, bytes)?);
    let (from, to) = (source.span(), target.span());
    from.zero()?;
    // Every row is read once, so that no cache helps.
    let mut order: Vec<u32> = (0..rows as u32).collect();
    order.shuffle(&mut SmallRng::seed_from_u64(0));
    let offsets: Vec<usize> = (0..=rows).step_by(BAG).collect();
    let repeated: Vec<u32> = order.iter().map(|row| row / BAG as u32).collect();
    let bags = Bagging { offsets: &offsets, weights: None, pooling: Pooling::Mean };
    let (index, pooling) = (Index::new(stream, &order)?, Sums::pooling(stream, &order, bags)?);
    let (merging, fewer) =
        (Sums::merging(stream, &repeated, rows / BAG, None)?, to.slice(0..bytes / BAG));

    type Case<'a> = (&'static str, usize, &'a dyn Fn() -> Result<(), CudaError>);
    let cases: [Case<'_>; 7] = [
        ("copy", 2 * bytes, &|| to.copy_from(from)),
        ("pack and scale", 2 * bytes, &|| cuda::pack(&[(from, DType::F32)], 0.5, to)),
        ("pack from bf16", bytes * 3 / 2, &|| {
            cuda::pack(&[(from.slice(0..bytes / 2), DType::BF16)], 0.5, to)
        }),
        ("unpack", 2 * bytes, &|| cuda::unpack(from, &[(to, DType::F32)])),
        ("expand", 2 * bytes, &|| index.gather(from, width, to)),
        ("pool", bytes + bytes / BAG, &|| pooling.run(from, width, fewer)),
        ("merge", bytes + bytes / BAG, &|| merging.run(from, width, fewer)),
    ];
    let mut copy = None;
    for (kernel, moved, queue) in cases {
        let sample = |_| {
            let start = Instant::now();
            (0..CALLS).try_for_each(|_| queue())?;
            stream.record()?.wait().map(|()| start.elapsed().as_secs_f64() / CALLS as f64)
        };
        let mut seconds = (0..SAMPLES).map(sample).collect::<Result<Vec<_>, _>>()?;
        let gb_per_s = moved as f64 / median(&mut seconds) / 1e9;
        let share_of_copy = gb_per_s / *copy.get_or_insert(gb_per_s);
        report(&Measurement { kernel, gb_per_s, share_of_copy }, arguments.json, |_| {
            format!("{kernel:<15} {gb_per_s:>7.1} GB/s, {:>3.0}% of a copy", 100.0 * share_of_copy)
        })?;
    }
    Ok(0)
}
