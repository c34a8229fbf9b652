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

use super::median;
use crate::arguments::BenchKernels;
use crate::print_as;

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

pub(super) fn run(arguments: &BenchKernels) -> Result<u8> {
    let stream = Stream::default_of(0)?;
    let width = arguments.dim;
    let rows = (arguments.size.as_u64() as usize / (4 * width)).max(1).next_multiple_of(BAG);
    anyhow::ensure!(rows <= 1 << 30, "that is {rows} rows, and the most is 2^30; lower --size");
    let bytes = 4 * rows * width;
    let source = Allocation::new(stream, bytes)?;
    let target = Allocation::new(stream, bytes)?;
    let from = source.span();
    let to = target.span();
    from.zero()?;
    // Every row is read once, so that no cache helps.
    let mut order: Vec<u32> = (0..rows as u32).collect();
    order.shuffle(&mut SmallRng::seed_from_u64(0));
    let offsets: Vec<usize> = (0..=rows).step_by(BAG).collect();
    let repeated: Vec<u32> = order.iter().map(|row| row / BAG as u32).collect();
    let bags = Bagging { offsets: &offsets, weights: None, pooling: Pooling::Mean };
    let index = Index::new(stream, &order)?;
    let pooling = Sums::pooling(stream, &order, bags)?;
    let merging = Sums::merging(stream, &repeated, rows / BAG, None)?;
    let fewer = to.slice(0..bytes / BAG);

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
        let mut seconds = [0.0; SAMPLES];
        for sample in &mut seconds {
            let start = Instant::now();
            for _ in 0..CALLS {
                queue()?;
            }
            stream.record()?.wait()?;
            *sample = start.elapsed().as_secs_f64() / CALLS as f64;
        }
        let gb_per_s = moved as f64 / median(&mut seconds) / 1e9;
        let share_of_copy = gb_per_s / *copy.get_or_insert(gb_per_s);
        let percent = 100.0 * share_of_copy;
        let words = format!("{kernel:<15} {gb_per_s:>7.1} GB/s, {percent:>3.0}% of a copy");
        print_as(arguments.json, &Measurement { kernel, gb_per_s, share_of_copy }, words)?;
    }
    Ok(0)
}
