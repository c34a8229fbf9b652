//! Loads a model into a job of its own, and scores rows with it.

use std::io::Write;
use std::path::Path;

use rowferry::{DType, Job};
use rowferry_dataset::{IgnoredRows, Scan};

use super::export::export;
use super::predictions::Predictions;
use crate::error::{Error, Result};
use crate::folder::config::ModelConfig;
use crate::metrics::{Accumulator, Scores};
use crate::network::{ModelFolder, Network, TABLE};

/// The weights of a model's newest good checkpoint.
pub struct TrainedModel<'a> {
    job: &'a Job,
    config: ModelConfig,
    network: Network,
}

impl TrainedModel<'_> {
    /// Loads the model in `folder`, whose config this is, and has `work` use it.
    pub fn with<T>(
        folder: &ModelFolder,
        config: &ModelConfig,
        work: impl FnOnce(&mut TrainedModel<'_>) -> Result<T>,
    ) -> Result<T> {
        // A job of its own, also where a launcher has started this process.
        let builder = Job::builder().without_timeline();
        let job = builder.cpu_only(true).into_ranks(1)?.remove(0).init()?;
        if job.plan().is_connected() {
            return Err(Error::Refused("loading the model would replace the rows of running servers; unset ROWFERRY_CONNECT".to_owned()));
        }
        // One shard holds all rows here, and none may be evicted to fit them.
        let mut unbounded = config.clone();
        unbounded.settings.max_memory = config.settings.max_memory.map(|_| 1 << 60);
        let mut network = Network::new(&job, &unbounded, TABLE, DType::F32, 0, false)?;
        network.load(&job, folder)?;
        let result = work(&mut TrainedModel { job: &job, config: config.clone(), network })?;
        job.finish()?;
        Ok(result)
    }

    /// Writes CSV with a line for each row: its cells in the columns to `keep`, and its score.
    pub fn predict(
        &mut self,
        scan: &Scan,
        keep: &[String],
        out: &mut dyn Write,
    ) -> Result<IgnoredRows> {
        let mut predictions = Predictions::start(out, keep)?;
        let ignored = scan.for_each(|chunk| {
            let mut logits =
                self.job.install(|| self.network.logits(&chunk.batch))?.iter().copied();
            for row in &chunk.rows {
                predictions.write(&row.kept, if row.is_good { logits.next() } else { None })?;
            }
            Ok::<_, Error>(())
        })?;
        predictions.finish()?;
        Ok(ignored)
    }

    /// Scores rows that have labels.
    pub fn evaluate(&mut self, scan: &Scan) -> Result<(Scores, IgnoredRows)> {
        let mut accumulator = Accumulator::default();
        let ignored = scan.for_each(|chunk| {
            let batch = chunk.batch;
            accumulator.add(
                self.job.install(|| self.network.logits(&batch))?,
                &batch.labels,
                &batch.weights,
            );
            Ok::<_, Error>(())
        })?;
        Ok((accumulator.finish().check_finite()?.scores(), ignored))
    }

    /// Writes the model in formats that other tools read, and returns the number of rows.
    pub fn export(&self, folder: &Path) -> Result<u64> {
        export(&self.config, &self.network, folder)
    }
}
