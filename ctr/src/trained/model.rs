//! Loads a model into a job of its own, and scores rows with it.

use std::borrow::Cow;
use std::io::{self, Write};
use std::path::Path;

use rowferry::{DType, Job};
use rowferry_dataset::{IgnoredRows, Judgement, Scan};

use super::breakdown::Breakdown;
use super::export::export;
use crate::error::{Error, Result};
use crate::folder::config::ModelConfig;
use crate::metrics::{Accumulator, Scores, probability};
use crate::network::{Declaration, ModelFolder, Network, TABLE};
use crate::reading::FieldReport;

const SCORE: &str = "score";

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
        let declaration = Declaration {
            table: TABLE,
            wire: DType::F32,
            examples: 0,
            expects_load: false,
            base_logit: 0.0,
        };
        let mut network = Network::new(&job, &unbounded, declaration)?;
        network.load(&job, folder)?;
        let result = work(&mut TrainedModel { job: &job, config: config.clone(), network })?;
        job.finish()?;
        Ok(result)
    }

    /// Refuses rows whose values the model mostly lacks, where it had them in training.
    /// Otherwise it returns the rates of the first rows, and warnings.
    pub fn judge(&self, scan: &Scan) -> Result<(Vec<FieldReport>, Vec<String>)> {
        let has_rows = |ids: &[u64]| self.network.table.contains(ids).map_err(Error::from);
        let Judgement { rates, warnings } = scan.judge(has_rows)?;
        let fields = rates.into_iter().map(|(field, rates)| FieldReport::new(field, Some(rates)));
        Ok((fields.collect(), [scan.warnings(), &warnings].concat()))
    }

    /// Writes CSV with a line for each row: its cells in the columns to `keep`, and its score.
    pub fn predict(
        &mut self,
        scan: &Scan,
        keep: &[String],
        out: &mut dyn Write,
    ) -> Result<IgnoredRows> {
        if keep.iter().any(|name| name.trim().eq_ignore_ascii_case(SCORE)) {
            return Err(Error::Refused(format!(
                "--keep names \"{SCORE}\", which is the column of the results; rename it in the data"
            )));
        }
        let mut out = csv::Writer::from_writer(out);
        write_line(&mut out, keep.iter().map(|name| name.trim().as_bytes()), SCORE)?;
        let ignored = scan.for_each(|chunk| {
            let mut logits = self.job.install(|| self.network.logits(&chunk.batch))?.iter();
            for row in &chunk.rows {
                // A row that was skipped has no logit.
                let logit = if row.is_good { logits.next() } else { None };
                let score = match logit {
                    Some(logit) if !logit.is_finite() => return Err(Error::Diverged),
                    Some(&logit) => (probability(logit.into()) as f32).to_string(),
                    None => String::new(),
                };
                write_line(&mut out, row.kept.iter().map(Vec::as_slice), &score)?;
            }
            Ok(())
        })?;
        out.flush().map_err(Error::Output)?;
        Ok(ignored)
    }

    /// Scores rows that have labels, and adds them to `breakdown`.
    pub fn evaluate(
        &mut self,
        scan: &Scan,
        breakdown: &mut Breakdown,
    ) -> Result<(Scores, IgnoredRows)> {
        let mut accumulator = Accumulator::default();
        let ignored = scan.for_each(|chunk| {
            let logits = self.job.install(|| self.network.logits(&chunk.batch))?;
            accumulator.add(logits, &chunk.batch.labels, &chunk.batch.weights);
            breakdown.add(&chunk, logits)
        })?;
        Ok((accumulator.finish().check_finite()?.scores(), ignored))
    }

    /// Writes the model in formats that other tools read, and returns the number of rows.
    pub fn export(&self, folder: &Path) -> Result<u64> {
        export(&self.config, &self.network, folder)
    }
}

fn write_line<'a>(
    out: &mut csv::Writer<impl Write>,
    kept: impl Iterator<Item = &'a [u8]>,
    last: &'a str,
) -> Result<()> {
    let written = out.write_record(kept.map(as_text).chain([last.as_bytes().into()]));
    written.map_err(|why| match why.into_kind() {
        csv::ErrorKind::Io(why) => Error::Output(why),
        other => Error::Output(io::Error::other(format!("{other:?}"))),
    })
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn as_text(cell: &[u8]) -> Cow<'_, [u8]> {
    let is_number =
        || str::from_utf8(cell).is_ok_and(|text| text.parse().is_ok_and(f64::is_finite));
    match cell.first() {
        Some(b'=' | b'@' | b'+' | b'-') if !is_number() => [b"'", cell].concat().into(),
        _ => cell.into(),
    }
}
