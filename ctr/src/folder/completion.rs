//! Whether a model's checkpoint is the last of its run.

use std::collections::BTreeMap;
use std::path::Path;

use rowferry::Saved;

use super::history::last_evaluated_step;
use crate::error::{Error, Result};

/// The key, among a checkpoint's extra bytes, of the step at which its run ends.
pub(crate) const LAST_STEP: &str = "the last step";

/// The step at which the run was to end, if the checkpoint says.
pub(crate) fn last_step(saved: &Saved) -> Option<u64> {
    let extra: BTreeMap<String, String> = serde_json::from_slice(&saved.extra).ok()?;
    extra.get(LAST_STEP)?.parse().ok()
}

/// Refuses a checkpoint of the model in `folder` that was saved on the way to its run's end.
pub(crate) fn check_run_finished(folder: &Path, saved: &Saved) -> Result<()> {
    let last = last_step(saved);
    let is_finished = match last {
        Some(last) => saved.step == last,
        // The first release recorded no last step. A run that finished has scored its checkpoint.
        None => last_evaluated_step(folder).is_none_or(|step| step == saved.step && step > 0),
    };
    if is_finished {
        return Ok(());
    }
    let of_last = last.map(|last| format!(" of {last}")).unwrap_or_default();
    Err(Error::Refused(format!(
        "the run in {} did not finish: its newest good checkpoint is of step {}{of_last}; finish it \
         with `rowferry train --resume`, or pass --unfinished to use that step",
        folder.display(),
        saved.step
    )))
}
