//! `rowferry bench read`.

use std::time::{Duration, Instant};

use anyhow::Result;
use rowferry::{Job, ReduceOp};
use rowferry_ctr::open_dataset;
use rowferry_dataset::{Order, Source, Worker};
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;

use crate::arguments::BenchRead;
use crate::rank::on_every_rank;
use crate::{Invocation, print_as};

const BATCH: usize = 4096;

pub(super) fn run(arguments: &BenchRead, invocation: &Invocation) -> Result<u8> {
    let source = arguments.reading.source(&arguments.data, Default::default())?;
    on_every_rank(arguments.job.clone(), 1, invocation, |job| measure(job, &source, arguments.json))
}

/// Of all threads, in the program and in the kernel.
fn cpu_seconds() -> f64 {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default().as_secs_f64()
}

/// Times all that `train` does with the data in its first epoch.
fn measure(job: &Job, source: &Source, is_json: bool) -> Result<()> {
    job.barrier()?;
    let start = Instant::now();
    let cpu_before = cpu_seconds();
    let data = open_dataset(job, source, &|| Ok(None))?;
    let parsing = start.elapsed().as_secs_f64();
    let worker = Worker { rank: job.rank(), world_size: job.size() };
    let mut rows = 0;
    let train = data.train_batches(worker, BATCH, Order::Shuffle, 0, 0);
    for batch in train.chain(data.test_batches(worker, BATCH)) {
        rows += std::hint::black_box(batch?).labels.len();
    }
    drop(data);
    let mut sums = [rows as f64, cpu_seconds() - cpu_before];
    job.allreduce(&mut sums, ReduceOp::Sum)?;
    let seconds = start.elapsed().as_secs_f64();
    if job.rank() > 0 {
        return Ok(());
    }
    let [rows, cpu] = sums;
    let speed = (rows / seconds).round();
    let found =
        json!({"rows": rows as u64, "rows_per_s": speed, "counting_s": parsing, "cpu_s": cpu});
    let words = format!(
        "{rows} rows at {speed} rows/s; of {seconds:.3} s, parsing took {parsing:.3} s; all workers used {cpu:.3} s of CPU time"
    );
    print_as(is_json, &found, words)
}
