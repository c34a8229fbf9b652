//! A saved model, loaded into this process: `predict`, `eval` and `export`.

mod export;
mod predictions;

use std::io::Write;

use predictions::Predictions;
use rowferry::{DType, Job};

use crate::card::Card;
use crate::data::{Omissions, Scan};
use crate::error::{Error, Result};
use crate::metrics::{Ranking, Scores, Tally};
use crate::network::{ModelFolder, Network, TABLE};

/// The weights of a model's newest good checkpoint.
pub struct Trained {
    card: Card,
    network: Network,
}

impl Trained {
    /// Loads the model in `folder`, whose card this is, and has `work` use it.
    pub fn with<T>(
        folder: &ModelFolder,
        card: &Card,
        work: impl FnOnce(&mut Trained) -> Result<T>,
    ) -> Result<T> {
        // A job of its own, also where a launcher has started this process.
        let builder = Job::builder().without_timeline();
        let job = builder.cpu_only(true).into_ranks(1)?.remove(0).init()?;
        if job.plan().is_connected() {
            return Err(Error::Refused("loading the model would replace the rows of running servers; unset ROWFERRY_CONNECT".to_owned()));
        }
        // One shard holds all rows here, and none may be evicted to fit them.
        let mut unbounded = card.clone();
        unbounded.settings.max_memory = card.settings.max_memory.map(|_| 1 << 60);
        let mut network = Network::new(&job, &unbounded, TABLE, DType::F32, 0, false)?;
        network.load(&job, folder)?;
        let outcome = work(&mut Trained { card: card.clone(), network })?;
        Ok(job.finish().map(|()| outcome)?)
    }

    /// Writes CSV with a line for each row: its cells in the columns to `keep`, and its score.
    pub fn predict(
        &mut self,
        scan: &Scan,
        keep: &[String],
        out: &mut dyn Write,
    ) -> Result<Omissions> {
        let mut predictions = Predictions::start(out, keep)?;
        let omissions = scan.for_each(|chunk| {
            let mut logits = self.network.logits(&chunk.batch)?.iter().copied();
            chunk.rows.iter().try_for_each(|(is_good, kept)| {
                predictions.write(kept, is_good.then(|| logits.next()).flatten())
            })
        })?;
        predictions.finish().map(|()| omissions)
    }

    /// Scores rows that have labels.
    pub fn evaluate(&mut self, scan: &Scan) -> Result<(Scores, Omissions)> {
        let mut tally = Tally::default();
        let omissions = scan.for_each(|chunk| {
            let logits = self.network.logits(&chunk.batch);
            logits.map(|logits| tally.add(logits, &chunk.batch.labels, &chunk.batch.weights))
        })?;
        Ok((
            Some(tally.finish()).filter(Ranking::is_finite).ok_or(Error::Diverged)?.scores(),
            omissions,
        ))
    }
}
