//! Scores the rows of files: `predict` and `eval`.

use std::borrow::Cow;
use std::io::{self, Write};
use std::num::NonZero;

use rowferry_dataset::{Batch, Chunk, IgnoredRows, Judgement, Scan};
use rowferry_kernels::Executor;

use super::breakdown::Breakdown;
use super::model::{Scorer, TrainedModel, to_score};
use crate::error::{Error, Result};
use crate::metrics::{Accumulator, Scores};
use crate::reading::FieldReport;

const SCORE: &str = "score";
/// Fewer do not repay a thread's start.
const ROWS_PER_THREAD: usize = 1024;

fn all_cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

impl TrainedModel {
    /// Refuses rows whose values the model mostly lacks, where it had them in training.
    /// Otherwise it returns the rates of the first rows, and warnings.
    pub fn judge(&self, scan: &Scan) -> Result<(Vec<FieldReport>, Vec<String>)> {
        let has_rows = |ids: &[u64]| self.has_rows(ids);
        let Judgement { rates, warnings } = scan.judge(has_rows)?;
        let fields = rates.into_iter().map(|(field, rates)| FieldReport::new(field, Some(rates)));
        Ok((fields.collect(), [scan.warnings(), &warnings].concat()))
    }

    /// Gives `take` each chunk with its logits. The threads end with the call, so the process may fork.
    fn for_each(
        &self,
        scan: &Scan,
        threads: usize,
        mut take: impl FnMut(&Chunk, &[f32]) -> Result<()>,
    ) -> Result<IgnoredRows> {
        let executor = Executor::new(threads).map_err(Error::NoThread)?;
        let mut scorer = Scorer::default();
        scan.for_each(|chunk| {
            let (logits, _) = executor.install(|| scorer.logits(self, &chunk.batch))?;
            take(&chunk, &logits)
        })
    }

    /// A score for each row. `rows` is about their number, if that is known.
    pub fn scores(&self, scan: &Scan, rows: Option<usize>) -> Result<Vec<f32>> {
        let threads =
            all_cores().min(rows.map_or(usize::MAX, |rows| rows.div_ceil(ROWS_PER_THREAD)));
        let mut scores = Vec::new();
        self.for_each(scan, threads, |_, logits| {
            logits.iter().try_for_each(|&logit| to_score(logit).map(|score| scores.push(score)))
        })?;
        Ok(scores)
    }

    /// A score for each example, on this thread.
    pub fn scores_of_batch(&self, batch: &Batch) -> Result<Vec<f32>> {
        let executor = Executor::new(1).map_err(Error::NoThread)?;
        let (logits, _) = executor.install(|| Scorer::default().logits(self, batch))?;
        logits.into_iter().map(to_score).collect()
    }

    /// Writes CSV with a line for each row: its cells in the columns to `keep`, and its score.
    pub fn predict(
        &self,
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
        let ignored = self.for_each(scan, all_cores(), |chunk, logits| {
            let mut logits = logits.iter();
            for row in &chunk.rows {
                // A row that was skipped has no logit.
                let logit = if row.is_good { logits.next() } else { None };
                let score = match logit {
                    Some(&logit) => to_score(logit)?.to_string(),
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
        &self,
        scan: &Scan,
        breakdown: &mut Breakdown,
    ) -> Result<(Scores, IgnoredRows)> {
        let mut accumulator = Accumulator::default();
        let ignored = self.for_each(scan, all_cores(), |chunk, logits| {
            accumulator.add(logits, &chunk.batch.labels, &chunk.batch.weights);
            breakdown.add(chunk, logits)
        })?;
        Ok((accumulator.finish().check_finite()?.scores(), ignored))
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
