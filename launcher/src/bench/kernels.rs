//! `rowferry bench kernels`: each GPU kernel's bytes a second, beside a plain copy on the same GPU.

use std::time::Instant;

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rowferry::{DType, Pooling};
use rowferry_kernels::cuda::{self, Allocation, CudaError, Distinct, Expansion, RowTasks, Stream};
use rowferry_kernels::{Bagging, dedupe};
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
    let mut random = SmallRng::seed_from_u64(0);
    order.shuffle(&mut random);
    let offsets: Vec<usize> = (0..=rows).step_by(BAG).collect();
    let repeated: Vec<u32> = order.iter().map(|row| row / BAG as u32).collect();
    let bags = Bagging { offsets: &offsets, weights: None, pooling: Pooling::Mean };
    // Log-uniform numbers are close to a Zipf law: the first id has several percent of all terms.
    let draw = |_| ((rows / BAG) as f64).powf(random.random()) as u64;
    let (hot, skewed) = dedupe(&(0..rows).map(draw).collect::<Vec<_>>());

    let each = Expansion {
        width,
        distinct: rows,
        index: Some(&order),
        bags: None,
        expanded: to,
        stride: width,
    };
    let expanding = RowTasks::expanding(stream, &[(Distinct::OnGpu(from), each)])?;
    let pooled = Expansion { bags: Some(bags), ..each };
    let pooling = RowTasks::expanding(stream, &[(Distinct::OnGpu(from), pooled)])?;
    let merge = |index, distinct| {
        RowTasks::merging(stream, &[(Expansion { distinct, index, expanded: from, ..each }, to)])
    };
    let merging = merge(Some(&repeated[..]), rows / BAG)?;
    let merging_skewed = merge(Some(&skewed[..]), hot.len())?;

    type Case<'a> = (&'static str, usize, &'a dyn Fn() -> Result<(), CudaError>);
    let cases: [Case<'_>; 8] = [
        ("copy", 2 * bytes, &|| to.copy_from(from)),
        ("pack and scale", 2 * bytes, &|| cuda::pack(&[(from, DType::F32)], 0.5, to)),
        ("pack from bf16", bytes * 3 / 2, &|| {
            cuda::pack(&[(from.slice(0..bytes / 2), DType::BF16)], 0.5, to)
        }),
        ("unpack", 2 * bytes, &|| cuda::unpack(from, &[(to, DType::F32)])),
        ("expand", 2 * bytes, &|| expanding.run()),
        ("pool", bytes + bytes / BAG, &|| pooling.run()),
        ("merge", bytes + bytes / BAG, &|| merging.run()),
        ("merge, skewed", bytes + 4 * hot.len() * width, &|| merging_skewed.run()),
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
