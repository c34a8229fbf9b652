//! The result of a run, as `--json` prints it.

use std::fmt;

use bytesize::ByteSize;
use rowferry::{Dense, DiskUsage, Job};
use serde::Serialize;

use super::search::Check;
use crate::error::Result;
use crate::metrics::Scores;
use crate::network::Network;
use crate::reading::FieldReport;
use crate::settings::Settings;

/// How a run went. Every rank gets the same scores.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub scores: Scores,
    /// A sentence, if the model is no better than a guess.
    pub verdict: Option<String>,
    pub validation: Option<Validation>,
    /// All that were run, with a fraction if the last was cut short.
    pub epochs: f64,
    pub settings: Settings,
    /// With the reading of the data, and without evaluation.
    pub examples_per_second: f64,
    pub steps: u64,
    pub workers: usize,
    pub servers: usize,
    pub collective: String,
    pub rows: u64,
    pub digest: String,
    /// If the table spills.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk: Option<Disk>,
    pub skipped_rows: u64,
    /// The rates and the warnings are on rank 0 alone.
    pub fields: Vec<FieldReport>,
    pub warnings: Vec<String>,
    /// For the demo, what the true click probabilities score.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_auc: Option<f64>,
}

/// How a table that spills has used the disk, since it was last loaded.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Disk {
    pub hit_rate: f64,
    #[serde(flatten)]
    pub usage: DiskUsage,
}

impl fmt::Display for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DiskUsage { file_bytes, read_bytes, written_bytes, wait_seconds, .. } = self.usage;
        let [file, read, written] = [file_bytes, read_bytes, written_bytes].map(ByteSize);
        write!(
            f,
            "{:.1}% of the look-ups found their row in memory; the spill files have {file}, with \
             {read} read, {written} written and {wait_seconds:.1} s of waiting",
            100.0 * self.hit_rate
        )
    }
}

/// The weights that the validation rows chose.
#[derive(Clone, Debug, Serialize)]
pub struct Validation {
    pub rows: u64,
    pub epoch: f64,
    pub step: u64,
    pub auc: Option<f64>,
    pub logloss: f64,
}

impl Validation {
    pub(super) fn new(Check { step, epoch, auc, logloss, .. }: Check, rows: u64) -> Validation {
        Validation { rows, epoch, step, auc, logloss }
    }
}

/// The number of rows, and a hash of all weights.
pub(super) fn rows_and_digest(job: &Job, network: &Network) -> Result<(u64, u128)> {
    // One pass over the table is enough, so rank 0 makes it for all.
    let mut words = [0; 3];
    if job.rank() == 0 {
        let table = network.table.summary()?;
        let digest =
            network.layers.iter().map(Dense::digest).fold(table.digest, u128::wrapping_add);
        words = [table.rows as i64, (digest >> 64) as i64, digest as i64];
    }
    job.named("digest").broadcast(&mut words, 0)?;
    let [rows, high, low] = words.map(|word| word as u64);
    Ok((rows, u128::from(high) << 64 | u128::from(low)))
}
