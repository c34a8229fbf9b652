//! The result of `rowferry train`, which `--json` prints.

use serde::Serialize;

use crate::metrics::Scores;

/// How a run went. Every rank gets the same scores.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub scores: Scores,
    /// With the reading of the data, and without evaluation.
    pub examples_per_second: f64,
    pub steps: u64,
    pub workers: usize,
    pub servers: usize,
    pub collective: String,
    pub rows: u64,
    pub digest: String,
    pub skipped_rows: u64,
    /// For the demo, what the true click probabilities score.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_auc: Option<f64>,
}
