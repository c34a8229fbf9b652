//! What each epoch did: its losses, scores and times, which are the lines of `metrics.jsonl`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::atomic::write_atomically;
use crate::error::{Error, Result};
use crate::metrics::Scores;

const FILE: &str = "metrics.jsonl";
pub(crate) const VERSION: u32 = 1;

/// The parts of a step, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Read,
    WaitForRows,
    Forward,
    Backward,
    Update,
    Save,
}

/// One line of the file. docs/models.md says what the fields mean.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Epoch {
    pub(crate) version: u32,
    pub epoch: u64,
    pub step: u64,
    pub train_loss: Option<f64>,
    #[serde(flatten)]
    pub scores: Scores,
    #[serde(default)]
    pub valid_auc: Option<f64>,
    #[serde(default)]
    pub valid_logloss: Option<f64>,
    pub(crate) ms_per_step: BTreeMap<Phase, f64>,
    pub(crate) losses: Vec<(u64, f64)>,
}

/// The step of the last epoch in a model's metrics, or 0. `None` if the folder has no metrics.
pub(crate) fn last_evaluated_step(folder: &Path) -> Option<u64> {
    let text = fs::read_to_string(folder.join(FILE)).ok()?;
    let epochs = text.lines().filter_map(|line| serde_json::from_str::<Epoch>(line).ok());
    Some(epochs.map(|epoch| epoch.step).max().unwrap_or(0))
}

/// The epochs so far, on the rank that writes the file.
#[derive(Default)]
pub(crate) struct History {
    path: Option<PathBuf>,
    pub(crate) epochs: Vec<Epoch>,
}

impl History {
    /// Keeps what the file says up to step `first`, after which this run starts.
    pub(crate) fn open(folder: Option<&Path>, first: u64) -> Result<History> {
        let Some(path) = folder.map(|folder| folder.join(FILE)) else {
            return Ok(History::default());
        };
        let text = fs::read_to_string(&path).unwrap_or_default();
        let mut kept = String::new();
        let mut epochs = Vec::new();
        for line in text.lines() {
            // A crash may have cut the last line.
            if let Ok(epoch) = serde_json::from_str::<Epoch>(line)
                && epoch.step <= first
            {
                kept += &format!("{line}\n");
                epochs.push(epoch);
            }
        }
        write_atomically(&path, &kept)?;
        Ok(History { path: Some(path), epochs })
    }

    pub(crate) fn add(&mut self, epoch: Epoch) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        if self.epochs.last().is_none_or(|last| last.epoch < epoch.epoch) {
            let line = serde_json::to_string(&epoch).map_err(Error::writing(path))? + "\n";
            let file = File::options().append(true).create(true).open(path);
            file.and_then(|mut file| file.write_all(line.as_bytes()))
                .map_err(Error::writing(path))?;
            self.epochs.push(epoch);
        }
        Ok(())
    }
}
