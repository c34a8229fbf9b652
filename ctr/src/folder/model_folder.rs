//! A folder that a model is taken from.

use std::path::{Path, PathBuf};

use rowferry::{Checkpoint, SpillCap};

use super::completion::check_run_finished;
use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub struct ModelFolder {
    /// What `--out` was.
    pub path: PathBuf,
    /// Whether a run that did not finish is accepted.
    pub allow_unfinished: bool,
    /// Limits the memory of its rows, when they are loaded for scoring.
    pub cap: Option<SpillCap>,
}

impl ModelFolder {
    /// Whether its checkpoint with this step and these extra bytes may be used.
    pub(crate) fn accept(&self, step: u64, extra: &[u8]) -> Result<()> {
        if self.allow_unfinished {
            return Ok(());
        }
        check_run_finished(&self.path, step, extra).or_else(|refusal| {
            // The message names the step that `--unfinished` would get, whose rows are whole.
            let good = Checkpoint::newest(&self.path)?;
            check_run_finished(&self.path, good.step(), &good.extra()?).and(Err(refusal))
        })
    }
}

pub(crate) fn no_checkpoint(folder: &Path) -> Error {
    let why = "its training has saved no checkpoint".to_owned();
    Error::NoModel { folder: folder.to_owned(), why }
}
