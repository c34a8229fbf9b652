//! `rowferry bench read`.

use std::time::Instant;

use anyhow::Result;
use rowferry_ctr::data::{Dataset, Share};
use serde_json::json;

use super::report;
use crate::arguments::BenchRead;

const BATCH: usize = 4096;

/// Times all that `train` does with the data in its first epoch, on one thread.
pub(crate) fn run(arguments: &BenchRead) -> Result<u8> {
    let (start, alone) = (Instant::now(), Share { rank: 0, workers: 1 });
    let data = Dataset::open(&arguments.reading.source(&arguments.data, Default::default()))?;
    let (counting, mut rows) = (start.elapsed().as_secs_f64(), 0);
    for batch in data.train_batches(alone, BATCH, 0, 0).chain(data.test_batches(alone, BATCH)) {
        rows += std::hint::black_box(batch?).labels.len();
    }
    let seconds = start.elapsed().as_secs_f64();
    let speed = (rows as f64 / seconds).round();
    let found = json!({"rows": rows, "rows_per_s": speed, "counting_s": counting});
    report(&found, arguments.json, |_| {
        format!("{rows} rows at {speed} rows/s; of {seconds:.3} s, counting took {counting:.3} s")
    })
    .map(|()| 0)
}
