//! How far the run that saved a checkpoint had come.

use std::path::Path;

use serde_json::Value;

use super::history::last_evaluated_step;
use crate::error::{Error, Result};

/// The key, among a checkpoint's extra bytes, of how far its run had come.
pub(crate) const PROGRESS: &str = "the progress";

fn progress(extra: &[u8]) -> Value {
    serde_json::from_slice::<Value>(extra)
        .unwrap_or_default()
        .get(PROGRESS)
        .cloned()
        .unwrap_or_default()
}

/// Whether its run has yet to end, and has chosen the best weights so far by validation.
pub(crate) fn defers_to_best(extra: &[u8]) -> bool {
    let progress = progress(extra);
    progress["is_finished"] == false && !progress["search"]["best"].is_null()
}

/// Refuses a checkpoint of the model in `folder` that was saved on the way to its run's end.
pub(crate) fn check_run_finished(folder: &Path, step: u64, extra: &[u8]) -> Result<()> {
    let is_finished = match progress(extra)["is_finished"].as_bool() {
        Some(is_finished) => is_finished,
        // The first release recorded no progress. A run that finished has scored its checkpoint.
        None => last_evaluated_step(folder).is_none_or(|last| last == step && last > 0),
    };
    if is_finished {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "the run in {} did not finish: its newest good checkpoint is of step {step}; finish it \
         with `rowferry train --resume`, or pass --unfinished to use that step",
        folder.display(),
    )))
}
