//! What a run is given: its options, and an observer of its progress.

use std::path::{Path, PathBuf};

use rowferry::{DType, Plan};
use rowferry_dataset::{Dataset, Order, Source};

use crate::folder::config::Settings;
use crate::folder::history::Epoch;
use crate::network::ModelFolder;
use crate::reading::FieldReport;

#[derive(Clone, Debug)]
pub struct Options {
    pub source: Source,
    pub settings: Settings,
    pub epochs: u64,
    /// Without one, a run that is resumed keeps its own, and a new one is shuffled whole.
    pub order: Option<Order>,
    /// The type that gradients and rows travel as.
    pub wire: DType,
    /// The table's name on the servers.
    pub table: String,
    /// A model to start from.
    pub init: Option<ModelFolder>,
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

/// Is told how training goes on this rank.
pub trait Observer: Send {
    /// Training is about to go on until step `steps`, from a checkpoint's step if it resumes one.
    fn started(&mut self, plan: &Plan, data: &Dataset, steps: u64, resumed: Option<(u64, &Path)>);
    /// A step is done. `loss` is the mean over this rank's examples, if it had any.
    fn stepped(&mut self, loss: Option<f32>);
    /// An epoch is done, and the test rows are scored.
    fn evaluated(&mut self, epoch: &Epoch);
    /// The data has values that the model of `--init` lacks. Only rank 0 hears of it.
    fn found_new_values(&mut self, fields: &[FieldReport]);
    /// Something about the data looks wrong. Only rank 0 hears of it.
    fn warned(&mut self, warning: &str);
}
