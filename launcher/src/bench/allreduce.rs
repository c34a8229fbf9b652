//! `rowferry bench allreduce`: an f32 sum in place.
//!
//! A sample refills the buffer, passes a barrier, times the call and keeps the slowest rank's time.

use std::time::Instant;

use anyhow::{Result, ensure};
use rowferry::{Job, ReduceOp};
use serde::Serialize;

use super::median;
use crate::arguments::BenchAllreduce;
use crate::rank::on_every_rank;
use crate::{Invocation, print_as};

const MIB: usize = 1 << 20;
const SIZES: [usize; 5] = [4 << 10, 64 << 10, MIB, 16 * MIB, 64 * MIB];
const WARM_UP: usize = 3;
const CACHE_LINE: usize = 64;

#[derive(Serialize)]
struct Measurement {
    bytes: usize,
    /// `private` is the caller's own memory, and `shared` is memory that rowferry allocated.
    buffers: &'static str,
    median_us: f64,
    correct: bool,
    workers: usize,
    collective: String,
}

pub(super) fn run(arguments: &BenchAllreduce, invocation: &Invocation) -> Result<u8> {
    on_every_rank(arguments.job.clone(), 2, invocation, |job| {
        for bytes in SIZES {
            let len = bytes / size_of::<f32>();
            let mut private = vec![0f32; len + CACHE_LINE];
            let start = private.as_ptr().align_offset(CACHE_LINE);
            let mut shared = job.buffer(len)?;
            let private = &mut private[start..start + len];
            for (buffers, data) in [("private", private), ("shared", &mut shared[..])] {
                let found = measure(job, buffers, data)?;
                if job.rank() == 0 {
                    print_as(arguments.json, &found, in_words(&found))?;
                }
                ensure!(found.correct, "the sum of {bytes} bytes is wrong; please report this");
            }
        }
        Ok(())
    })
}

fn measure(job: &Job, buffers: &'static str, data: &mut [f32]) -> Result<Measurement> {
    let bytes = size_of_val(data);
    let ranks = job.size();
    let samples = if bytes >= 16 * MIB { 15 } else { 101 };
    // A short call is timed back to back, as often as the growing sums still fit an f32.
    let calls = if bytes >= MIB { 1 } else { 16.min(112 / (ranks.ilog2() + 1)) };
    let pattern: [f32; 8] = std::array::from_fn(|at| (job.rank() + 1 + at) as f32);
    let mut seconds = Vec::new();
    for _ in 0..WARM_UP + samples {
        data.as_chunks_mut().0.fill(pattern);
        job.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            job.allreduce(data, ReduceOp::Sum)?;
        }
        seconds.push(start.elapsed().as_secs_f64() / f64::from(calls));
        // Keeps the next refill out of a slower rank's time.
        job.barrier()?;
    }
    let is_right = |(at, &sum): (usize, &f32)| {
        let expected =
            ((ranks + 1) as f64 / 2.0 + (at % 8) as f64) * (ranks as f64).powi(calls as i32);
        (f64::from(sum) - expected).abs() <= 1e-4 * expected
    };
    let mut is_correct = [i32::from(data.iter().enumerate().all(is_right))];
    job.allreduce(&mut is_correct, ReduceOp::Min)?;
    job.allreduce(&mut seconds, ReduceOp::Max)?;
    let median_us = (median(&mut seconds[WARM_UP..]) * 1e8).round() / 100.0;
    let collective = job.plan().collective().to_string();
    let correct = is_correct == [1];
    Ok(Measurement { bytes, buffers, median_us, correct, workers: ranks, collective })
}

fn in_words(found: &Measurement) -> String {
    let Measurement { bytes, buffers, median_us, workers, collective, .. } = found;
    let kib = bytes >> 10;
    let speed = *bytes as f64 / median_us / 1e3;
    format!(
        "{workers} ranks by {collective}, {buffers:<7} buffers, {kib:>5} KiB: {median_us:>9.2} µs, {speed:>5.2} GB/s"
    )
}
