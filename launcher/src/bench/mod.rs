//! `rowferry bench`. Each benchmark follows the method of its peer in `benches/peers`.

mod allreduce;
mod checkpoint;
mod kernels;
mod read;
mod rows;

use crate::Invocation;
use crate::arguments::Bench;

pub(crate) fn run(benchmark: &Bench, invocation: &Invocation) -> anyhow::Result<u8> {
    match benchmark {
        Bench::Allreduce(arguments) => allreduce::run(arguments, invocation),
        Bench::Rows(arguments) => rows::run(arguments, invocation),
        Bench::Checkpoint(arguments) => checkpoint::run(arguments),
        Bench::Kernels(arguments) => kernels::run(arguments),
        Bench::Read(arguments) => read::run(arguments, invocation),
    }
}

/// The middle of `samples`, or the upper of the two in the middle.
fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
