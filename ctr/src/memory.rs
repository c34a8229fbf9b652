//! The memory that training takes, estimated from a model's shape and its data.

use bytesize::ByteSize;
use rowferry_dataset::{Profile, SHUFFLE_WINDOW};
use serde::Serialize;

use crate::folder::config::ModelConfig;

/// The most that a table's index takes for one row. A test holds it to what the servers count.
const INDEX_BYTES: u64 = 26;
/// The most memory that a row takes while it is on the disk.
const SPILLED_ROW_BYTES: u64 = INDEX_BYTES + 5;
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

    /// What to do if a table of so many `rows` does not fit in `usable` bytes.
    pub fn advice(&self, usable: u64, rows: u64) -> Option<String> {
        if self.total <= usable {
            return None;
        }
        let [total, all] = [self.total, usable].map(ByteSize);
        let problem = format!("training needs about {total}, and this machine has {all}");
        // A third stays for the system, and for what the estimate has missed.
        let cap = usable.saturating_sub(self.window + self.worker) / 3 * 2;
        let index = rows * SPILLED_ROW_BYTES;
        if index > cap - cap / 8 {
            return Some(format!(
                "{problem}, too little even if rows spill to a disk, since their index takes {}; \
                 use more hosts, --min-count, or a smaller --batch",
                ByteSize(index)
            ));
        }
        Some(format!(
            "{problem}; add --max-memory {}MiB --when-full spill --spill-dir DIR, on a local disk with {} free",
            cap >> 20,
            ByteSize(self.table / 2 * 5)
        ))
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

    #[test]
    fn a_table_beyond_memory_gets_the_flags_for_spilling() {
        use super::Estimate;
        let gib = 1 << 30;
        let estimate = Estimate { table: 40 * gib, window: gib, worker: gib, total: 42 * gib };
        assert_eq!(estimate.advice(64 * gib, 100_000_000), None);
        let flags = "--max-memory 4096MiB --when-full spill --spill-dir DIR, on a local disk with 100.0 GiB";
        assert!(estimate.advice(8 * gib, 100_000_000).unwrap().contains(flags));
        assert!(estimate.advice(4 * gib, 100_000_000).unwrap().contains("use more hosts"));
    }
}
