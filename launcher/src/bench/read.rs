//! `rowferry bench read`.

use std::time::Instant;

use anyhow::Result;
use rowferry_dataset::{Dataset, Worker};
use serde_json::json;

use crate::arguments::BenchRead;
use crate::print_as;

const BATCH: usize = 4096;

/// Times all that `train` does with the data in its first epoch, on one thread.
pub(super) fn run(arguments: &BenchRead) -> Result<u8> {
    let start = Instant::now();
    let data = Dataset::open(&arguments.reading.source(&arguments.data, Default::default()))?;
    let counting = start.elapsed().as_secs_f64();
    let mut rows = 0;
    let train = data.train_batches(Worker::ALONE, BATCH, 0, 0);
    for batch in train.chain(data.test_batches(Worker::ALONE, BATCH)) {
        rows += std::hint::black_box(batch?).labels.len();
    }
    let seconds = start.elapsed().as_secs_f64();
    let speed = (rows as f64 / seconds).round();
    let found = json!({"rows": rows, "rows_per_s": speed, "counting_s": counting});
    let words =
        format!("{rows} rows at {speed} rows/s; of {seconds:.3} s, counting took {counting:.3} s");
    print_as(arguments.json, &found, words).map(|()| 0)
}
