//! What a run is given: its options, and an observer of its progress.

use std::ops::Range;
use std::path::{Path, PathBuf};

use rowferry::{DType, Plan};
use rowferry_dataset::{Dataset, Order, Source};

use super::search::Check;
use crate::error::Error;
use crate::folder::ModelFolder;
use crate::folder::history::Epoch;
use crate::reading::FieldReport;
use crate::settings::{Choices, Settings};

#[derive(Clone, Debug)]
pub struct Options {
    pub source: Source,
    pub choices: Choices,
    /// The most. Without it, training goes on for as long as it gains.
    pub epochs: Option<u64>,
    /// Whether rows may be set aside for validation.
    pub sets_aside: bool,
    /// Without one, a run that is resumed keeps its own, and a new one is shuffled whole.
    pub order: Option<Order>,
    /// The type that gradients and rows travel as.
    pub wire: DType,
    /// The table's name on the servers.
    pub table: String,
    /// The most memory for the table, and the folder for its other rows. It changes no result.
    pub spill: Option<(u64, PathBuf)>,
    /// A model to start from, and its settings.
    pub init: Option<(ModelFolder, Settings)>,
    pub checkpoints: Option<CheckpointOptions>,
}

#[derive(Clone, Debug)]
pub struct CheckpointOptions {
    pub out: PathBuf,
    /// In steps. The last step is always saved.
    pub every: Option<u64>,
    pub resume: bool,
    pub keep: usize,
}

/// A run that is about to take its steps.
pub struct Start<'a> {
    pub plan: &'a Plan,
    pub data: &'a Dataset,
    pub settings: &'a Settings,
    /// Whether any rows are scored to choose the best weights.
    pub validates: bool,
    /// The step and the path of the checkpoint that it goes on from.
    pub resumed: Option<(u64, &'a Path)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    /// Counted from 1.
    Epoch(u64),
    SetAside,
    HeldOut,
}

/// Is told how training goes on this rank.
pub trait Observer: Send {
    fn started(&mut self, start: &Start<'_>);
    /// These are the steps that are left of a pass.
    fn passing(&mut self, pass: Pass, steps: Range<u64>);
    /// A step is done. `loss` is the mean over this rank's examples, if it had any.
    fn stepped(&mut self, loss: Option<f32>);
    /// The validation rows are scored. `next_rate` is absent if the search ends here.
    fn checked(&mut self, check: &Check, best: &Check, next_rate: Option<f64>);
    /// An epoch is done, and another follows in a run that has no validation rows.
    fn evaluated(&mut self, epoch: &Epoch);
    /// The data has values that the model of `--init` lacks. Only rank 0 hears of it.
    fn found_new_values(&mut self, fields: &[FieldReport]);
    /// The job has lost a worker, and this rank has saved that step or has failed to.
    fn rescued(&mut self, step: Result<u64, Error>);
    /// Something about the data looks wrong. Only rank 0 hears of it.
    fn warned(&mut self, warning: &str);
}
