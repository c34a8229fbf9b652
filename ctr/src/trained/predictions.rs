//! The CSV that `predict` prints.

use std::borrow::Cow;
use std::io::Write;

use crate::error::{Error, Result};
use crate::metrics::probability;

const SCORE: &str = "score";

pub(super) struct Predictions<'a>(csv::Writer<&'a mut dyn Write>);

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn as_text(cell: &[u8]) -> Cow<'_, [u8]> {
    let is_number =
        || str::from_utf8(cell).is_ok_and(|text| text.parse().is_ok_and(f64::is_finite));
    match cell.first() {
        Some(b'=' | b'@' | b'+' | b'-') if !is_number() => [b"'", cell].concat().into(),
        _ => cell.into(),
    }
}

impl<'a> Predictions<'a> {
    pub(super) fn start(out: &'a mut dyn Write, keep: &[String]) -> Result<Self> {
        if keep.iter().any(|name| name.trim().eq_ignore_ascii_case(SCORE)) {
            return Err(Error::Refused(format!(
                "--keep names \"{SCORE}\", which is the column of the results; rename it in the data"
            )));
        }
        let mut predictions = Predictions(csv::Writer::from_writer(out));
        predictions.write_line(keep.iter().map(|name| name.trim().as_bytes()), SCORE)?;
        Ok(predictions)
    }

    /// A row that was skipped has no logit.
    pub(super) fn write(&mut self, kept: &[Vec<u8>], logit: Option<f32>) -> Result<()> {
        if logit.is_some_and(|logit| !logit.is_finite()) {
            return Err(Error::Diverged);
        }
        let score = logit.map(|logit| (probability(logit.into()) as f32).to_string());
        self.write_line(kept.iter().map(Vec::as_slice), &score.unwrap_or_default())
    }

    fn write_line<'b>(
        &mut self,
        kept: impl Iterator<Item = &'b [u8]>,
        last: &'b str,
    ) -> Result<()> {
        let written = self.0.write_record(kept.map(as_text).chain([last.as_bytes().into()]));
        written.map_err(|why| match why.into_kind() {
            csv::ErrorKind::Io(why) => Error::Output(why),
            other => Error::Output(std::io::Error::other(format!("{other:?}"))),
        })
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.0.flush().map_err(Error::Output)
    }
}
