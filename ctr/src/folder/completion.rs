//! Whether a model's checkpoint is the last of its run.

use std::path::Path;

use rowferry::Saved;
use serde_json::Value;

use super::history::last_evaluated_step;
use crate::error::{Error, Result};

/// The key, among a checkpoint's extra bytes, of how far its run had come.
pub(crate) const PROGRESS: &str = "the progress";

/// Refuses a checkpoint of the model in `folder` that was saved on the way to its run's end.
pub(crate) fn check_run_finished(folder: &Path, saved: &Saved) -> Result<()> {
    let extra: Value = serde_json::from_slice(&saved.extra).unwrap_or_default();
    let is_finished = match extra[PROGRESS]["is_finished"].as_bool() {
        Some(is_finished) => is_finished,
        // The first release recorded no progress. A run that finished has scored its checkpoint.
        None => last_evaluated_step(folder).is_none_or(|step| step == saved.step && step > 0),
    };
    if is_finished {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "the run in {} did not finish: its newest good checkpoint is of step {}; finish it \
         with `rowferry train --resume`, or pass --unfinished to use that step",
        folder.display(),
        saved.step
    )))
}
