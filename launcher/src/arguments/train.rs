//! The flags of `rowferry train`, and of `inspect`, which foresees what it would do.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use rowferry_ctr::Choices;
use rowferry_ctr::model::{Kind, Norm};

use super::data::DataFlags;
use super::job::{JobFlags, not_negative, positive, share, within};
use super::serve::{MemoryFlags, WhenFullName};

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum ModelName {
    /// A factorization machine plus an MLP over the same rows
    Deepfm,
    /// A cross network plus an MLP over the same rows
    Dcnv2,
    /// A factorization machine
    Fm,
    /// Logistic regression
    Lr,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum NormName {
    /// Over each step's examples, on all workers
    Batch,
    /// Over each example's units
    Layer,
    None,
}

/// The most, or none for `auto`.
#[derive(Clone, Copy)]
pub(crate) struct Epochs(pub Option<u64>);

fn epochs(text: &str) -> Result<Epochs, &'static str> {
    match text.parse() {
        Ok(count @ 1..) => Ok(Epochs(Some(count))),
        _ if text == "auto" => Ok(Epochs(None)),
        _ => Err("expected a whole number from 1, or `auto`"),
    }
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
    /// The widths of the MLP's layers [default: from 256 to 400,400, by the number of rows]
    #[arg(long, value_name = "W,…", value_delimiter = ',', value_parser = within(1..=16_384))]
    pub hidden: Option<Vec<usize>>,
    /// The layers of dcnv2's cross network [default: 2]
    #[arg(long, value_name = "N", value_parser = within(1..=16))]
    pub cross_layers: Option<usize>,
    /// How the MLP's layers are normalized [default: batch]
    #[arg(long, value_enum)]
    pub norm: Option<NormName>,
    /// Examples in a step, over all workers [default: from 16 to 4096, by the number of rows]
    #[arg(long, value_parser = within(1..=1 << 20))]
    pub batch: Option<usize>,
}

impl ShapeFlags {
    pub(crate) fn choices(&self) -> Choices {
        Choices {
            model: self.model.map(|name| match name {
                ModelName::Deepfm => Kind::DeepFm,
                ModelName::Dcnv2 => Kind::DcnV2,
                ModelName::Fm => Kind::Fm,
                ModelName::Lr => Kind::Lr,
            }),
            norm: self.norm.map(|name| match name {
                NormName::Batch => Norm::Batch,
                NormName::Layer => Norm::Layer,
                NormName::None => Norm::None,
            }),
            dim: self.dim,
            hidden: self.hidden.clone(),
            cross_layers: self.cross_layers,
            batch: self.batch,
            ..Choices::default()
        }
    }
}

#[derive(Args)]
pub(crate) struct Train {
    /// Files, folders, patterns or -: CSV or TSV, Criteo's layout, JSON Lines or libSVM, plain, gzip or zstd; or Parquet
    #[arg(required_unless_present_any = ["demo", "test", "valid"])]
    pub data: Vec<PathBuf>,
    /// Train on a generated log with a known signal
    #[arg(long, conflicts_with_all = ["data", "drop", "numeric", "multi", "ids", "test", "valid", "holdout", "init", "TargetFlags", "FileFlags"])]
    pub demo: bool,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub reading: DataFlags,

    #[command(flatten)]
    pub shape: ShapeFlags,
    /// The most passes over the training rows; training stops once the validation rows gain no more
    #[arg(long, value_name = "N|auto", default_value = "auto", value_parser = epochs, help_heading = "Model")]
    pub epochs: Epochs,
    /// Set no rows aside for validation: take all of --epochs, and keep the last
    #[arg(long, conflicts_with = "valid", help_heading = "Model")]
    pub no_valid: bool,
    /// The share of the MLP's units that each training example leaves out [default: 0.1]
    #[arg(long, value_name = "SHARE", value_parser = share, help_heading = "Model")]
    pub dropout: Option<f64>,
    /// Each step adds this share of a row to its gradient, if the batch has that row [default: 0]
    #[arg(long, value_name = "STRENGTH", value_parser = not_negative, help_heading = "Model")]
    pub l2: Option<f64>,
    /// The order of the training rows [default: shuffle]
    #[arg(long, value_enum, help_heading = "Model")]
    pub order: Option<OrderName>,
    /// The seed of the initial weights and of the shuffle [default: 0]
    #[arg(long, help_heading = "Model")]
    pub seed: Option<u64>,
    /// Adagrad's learning rate, for rows [default: by the model and the number of columns]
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
    /// After the loss of a worker, restart with one fewer, down to this many
    #[arg(long, value_name = "N", requires = "max_restarts", value_parser = within(1..=1024))]
    pub min_workers: Option<usize>,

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
    pub(crate) fn choices(&self) -> Choices {
        let evicts = self.memory.when_full() == WhenFullName::Evict;
        let cap = self.memory.max_memory.filter(|_| self.memory.spill_dir.is_none());
        Choices {
            dropout: self.dropout,
            l2: self.l2,
            seed: self.seed,
            row_lr: self.row_lr,
            dense_lr: self.dense_lr,
            min_count: self.min_count,
            max_age: self.max_age,
            max_memory: cap.map(|size| (size.as_u64(), evicts)),
            ..self.shape.choices()
        }
    }
}

#[derive(Args)]
pub(crate) struct Inspect {
    /// Data, with the flags that `train` would get; or a model's folder, or a checkpoint in it
    #[arg(required_unless_present_any = ["test", "valid"], value_name = "DATA|MODEL_DIR")]
    pub paths: Vec<PathBuf>,
    /// Print one JSON object for the data, or for each checkpoint
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub reading: DataFlags,
    #[command(flatten)]
    pub shape: ShapeFlags,
}
