//! The memory that training takes, estimated from a model's shape and its data.

use rowferry_dataset::{Profile, SHUFFLE_WINDOW};
use serde::Serialize;

use crate::folder::config::ModelConfig;

/// The most that a table's index takes for one row. A test holds it to what the servers count.
const INDEX_BYTES: u64 = 26;
/// A process that has read its first batch: code, threads and buffers.
const PROCESS_BYTES: u64 = 16 << 20;
/// Small batches take more memory for their bookkeeping than for their ids.
const MAX_BATCHES_AHEAD: u64 = 512;

/// The batches that wait to be used. They must last while the next window of rows is read.
pub(crate) fn batches_ahead(batch: usize) -> u64 {
    (SHUFFLE_WINDOW / 2 / batch as u64).min(MAX_BATCHES_AHEAD)
}

/// In bytes, with one worker. More workers share the table and the window.
#[derive(Serialize)]
pub struct Estimate {
    /// Rows, Adagrad's state and the index.
    pub table: u64,
    /// The rows that are shuffled together, and the batches that are read ahead.
    pub window: u64,
    /// Dense weights, their optimizer and a batch's activations, in each worker.
    pub worker: u64,
    pub total: u64,
}

pub(crate) fn table_bytes(rows: u64, width: usize) -> u64 {
    rows * (2 * (width * size_of::<f32>()) as u64 + INDEX_BYTES)
}

impl Estimate {
    /// For so many training `rows`, with no limit on the table.
    pub fn new(config: &ModelConfig, profile: &Profile, rows: u64) -> Estimate {
        let table = table_bytes(profile.ids, config.architecture().row_width());
        let ahead = batches_ahead(config.settings.batch) * config.settings.batch as u64;
        let held = rows.min(SHUFFLE_WINDOW) + rows.min(ahead);
        let window = (held as f64 * 8.0 * (profile.ids_per_row + 2.0)) as u64;
        let worker = PROCESS_BYTES
            + config.architecture().training_bytes(rows.min(config.settings.batch as u64)) as u64;
        Estimate { table, window, worker, total: table + window + worker }
    }
}

#[cfg(test)]
mod tests {
    use rowferry::{ErrorKind, Job, Optimizer, WhenFull};

    use super::table_bytes;

    #[test]
    fn a_table_needs_just_the_bytes_that_are_estimated() {
        let rows = 1000;
        let width = 17;
        let fill = |cap| {
            let job = Job::builder().cpu_only(true).into_ranks(1)?.remove(0).init()?;
            let table = job.table("rows", width).optimizer(Optimizer::adagrad(0.1));
            let table = table.max_memory(cap, WhenFull::Refuse).build()?;
            table.set(&Vec::from_iter(0..rows), &vec![0.0; rows as usize * width])?;
            job.finish()
        };
        fill(table_bytes(rows, width)).unwrap();
        assert_eq!(fill(table_bytes(rows, width) - 1).unwrap_err().kind(), ErrorKind::Full);
    }
}
