//! The result of `rowferry train`, which `--json` prints.

use std::time::Duration;

use rowferry::Dense;
use serde::Serialize;

use super::Run;
use crate::error::Result;
use crate::metrics::Scores;

/// How a run went. Every rank gets the same scores.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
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

impl Run<'_> {
    pub(super) fn report(&self, scores: Scores, training: Duration) -> Result<Report> {
        let seen = |step: u64| {
            (step / self.per_epoch) as f64 * self.data.train_rows() as f64
                + (step % self.per_epoch) as f64 * self.options.settings.batch as f64
        };
        let (steps, plan, (rows, digest)) =
            (self.per_epoch * self.options.epochs, self.job.plan(), self.fingerprint()?);
        Ok(Report {
            scores,
            examples_per_second: ((seen(steps) - seen(self.first)) / training.as_secs_f64())
                .round(),
            steps,
            workers: self.job.size(),
            servers: plan.servers(),
            collective: plan.collective().to_string(),
            rows,
            digest: format!("{digest:032x}"),
            skipped_rows: self.data.skipped_rows(),
            best_auc: self.data.best_auc(),
        })
    }

    /// The number of rows, and a hash of all weights.
    fn fingerprint(&self) -> Result<(u64, u128)> {
        // One pass over the table is enough, so rank 0 makes it for all.
        let mut words = [0; 3];
        if self.job.rank() == 0 {
            let table = self.network.table.summary()?;
            let digest = self
                .network
                .layers
                .iter()
                .map(Dense::digest)
                .fold(table.digest, u128::wrapping_add);
            words = [table.rows as i64, (digest >> 64) as i64, digest as i64];
        }
        self.job.named("digest").broadcast(&mut words, 0)?;
        let [rows, high, low] = words.map(|word| word as u64);
        Ok((rows, u128::from(high) << 64 | u128::from(low)))
    }
}
