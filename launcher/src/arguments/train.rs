//! The flags of `rowferry train`, and of `inspect`, which foresees what it would do.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use rowferry_ctr::Settings;
use rowferry_ctr::model::Kind;

use super::data::DataFlags;
use super::job::{JobFlags, positive, within};
use super::serve::{MemoryFlags, WhenFullName};

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum ModelName {
    /// A factorization machine plus an MLP over the same rows
    Deepfm,
    /// A factorization machine
    Fm,
    /// Logistic regression
    Lr,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum OrderName {
    /// Shuffle the whole set
    Shuffle,
    /// Shuffle only among neighbours, for a log in time order
    File,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Wire {
    F32,
    Bf16,
    F16,
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct ShapeFlags {
    /// The kind of model [default: deepfm]
    #[arg(long, value_enum)]
    pub model: Option<ModelName>,
    /// The width of an embedding [default: 16]
    #[arg(long, value_parser = within(1..=1024))]
    pub dim: Option<usize>,
    /// The widths of the MLP's layers [default: 400,400]
    #[arg(long, value_name = "W,…", value_delimiter = ',', value_parser = within(1..=16_384))]
    pub hidden: Option<Vec<usize>>,
    /// Examples in a step, over all workers [default: 256]
    #[arg(long, value_parser = within(1..=1 << 20))]
    pub batch: Option<usize>,
}

impl ShapeFlags {
    /// `base`, overridden by the flags that were given.
    pub(crate) fn apply_to(&self, base: Settings) -> Settings {
        let model = self.model.map_or(base.model, |name| match name {
            ModelName::Deepfm => Kind::DeepFm,
            ModelName::Fm => Kind::Fm,
            ModelName::Lr => Kind::Lr,
        });
        let dim = self.dim.unwrap_or(base.dim);
        let batch = self.batch.unwrap_or(base.batch);
        Settings { model, dim, hidden: self.hidden.clone().unwrap_or(base.hidden), batch, ..base }
    }
}

#[derive(Args)]
pub(crate) struct Train {
    /// Files, folders, patterns or -: CSV or TSV, Criteo's layout, JSON Lines or libSVM, plain, gzip or zstd; or Parquet
    #[arg(required_unless_present_any = ["demo", "test"])]
    pub data: Vec<PathBuf>,
    /// Train on a generated log with a known signal
    #[arg(long, conflicts_with_all = ["data", "drop", "numeric", "multi", "ids", "test", "init", "TargetFlags", "FileFlags"])]
    pub demo: bool,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub reading: DataFlags,

    #[command(flatten)]
    pub shape: ShapeFlags,
    /// Passes over the training rows
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..), help_heading = "Model")]
    pub epochs: u64,
    /// The order of the training rows [default: shuffle]
    #[arg(long, value_enum, help_heading = "Model")]
    pub order: Option<OrderName>,
    /// The seed of the initial weights and of the shuffle [default: 0]
    #[arg(long, help_heading = "Model")]
    pub seed: Option<u64>,
    /// Adagrad's learning rate, for rows [default: 0.02]
    #[arg(long, value_name = "RATE", value_parser = positive, help_heading = "Model")]
    pub row_lr: Option<f64>,
    /// Adam's learning rate, for dense weights [default: 0.001]
    #[arg(long, value_name = "RATE", value_parser = positive, help_heading = "Model")]
    pub dense_lr: Option<f64>,
    /// Continue training this model, whose columns and settings become the defaults
    #[arg(long, value_name = "MODEL_DIR", help_heading = "Model")]
    pub init: Option<PathBuf>,
    /// Let --init take the newest good checkpoint of a run that did not finish
    #[arg(long, requires = "init", help_heading = "Model")]
    pub unfinished: bool,

    /// The folder for the model, its metrics and its report; it is also saved after Ctrl-C or SIGTERM
    #[arg(long, value_name = "DIR", help_heading = "Checkpoints")]
    pub out: Option<PathBuf>,
    /// Also save every STEPS steps
    #[arg(long, value_name = "STEPS", requires = "out", value_parser = clap::value_parser!(u64).range(1..), help_heading = "Checkpoints")]
    pub checkpoint_every: Option<u64>,
    /// How many of the newest checkpoints to keep
    #[arg(long, value_name = "N", default_value_t = 3, requires = "out", value_parser = within(1..=1 << 20), help_heading = "Checkpoints")]
    pub keep_checkpoints: usize,
    /// Continue from the newest good checkpoint in --out, if there is one
    #[arg(long, requires = "out", help_heading = "Checkpoints")]
    pub resume: bool,
    /// Start the job again after a failure, up to this many times
    #[arg(
        long,
        value_name = "N",
        default_value_t = 0,
        requires = "out",
        help_heading = "Checkpoints"
    )]
    pub max_restarts: u32,

    /// Give an id a row only after it has appeared in this many steps [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 24), help_heading = "Memory")]
    pub min_count: Option<u32>,
    /// Remove a row whose id has not appeared for this many steps
    #[arg(long, value_name = "STEPS", value_parser = clap::value_parser!(u32).range(1..=1 << 30), help_heading = "Memory")]
    pub max_age: Option<u32>,
    #[command(flatten)]
    pub memory: MemoryFlags,

    #[command(flatten)]
    pub job: JobFlags,
    /// The table's name on running servers; each run needs its own
    #[arg(long, value_name = "NAME", default_value = rowferry_ctr::TABLE)]
    pub table: String,
    /// The type in which gradients and rows are sent; 16 bits halve the traffic and round the values
    #[arg(long, value_enum, value_name = "TYPE", default_value = "f32")]
    pub wire: Wire,
}

impl Train {
    /// `base`, overridden by the flags that were given.
    pub(crate) fn override_settings(&self, base: Settings) -> Settings {
        let base = self.shape.apply_to(base);
        let cap = self.memory.max_memory.map(|size| size.as_u64());
        Settings {
            seed: self.seed.unwrap_or(base.seed),
            row_lr: self.row_lr.unwrap_or(base.row_lr),
            dense_lr: self.dense_lr.unwrap_or(base.dense_lr),
            min_count: self.min_count.unwrap_or(base.min_count),
            max_age: self.max_age.or(base.max_age),
            max_memory: cap.or(base.max_memory),
            evicts: cap.map_or(base.evicts, |_| self.memory.when_full == WhenFullName::Evict),
            ..base
        }
    }
}

#[derive(Args)]
pub(crate) struct Inspect {
    /// Data, with the flags that `train` would get; or a model's folder, or a checkpoint in it
    #[arg(required_unless_present = "test", value_name = "DATA|MODEL_DIR")]
    pub paths: Vec<PathBuf>,
    /// Print one JSON object for the data, or for each checkpoint
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub reading: DataFlags,
    #[command(flatten)]
    pub shape: ShapeFlags,
}
