//! The flags of `rowferry train`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::{JobFlags, MemoryFlags, positive, within};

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
pub(crate) enum Wire {
    F32,
    Bf16,
    F16,
}

#[derive(Args)]
pub(crate) struct Train {
    /// Criteo-layout TSV, or CSV with a header and --label; plain or gzip
    #[arg(required_unless_present = "demo")]
    pub data: Vec<PathBuf>,
    /// Train on a generated log with a known signal
    #[arg(long, conflicts_with_all = ["data", "label", "positive", "drop", "numeric", "multi", "test"])]
    pub demo: bool,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,

    /// The column to predict
    #[arg(long, value_name = "COLUMN", help_heading = "Data")]
    pub label: Option<String>,
    /// The labels that mean a click [default: 1, yes, true]
    #[arg(
        long,
        value_name = "V,…",
        value_delimiter = ',',
        allow_negative_numbers = true,
        help_heading = "Data"
    )]
    pub positive: Vec<String>,
    /// Columns to leave out
    #[arg(long, value_name = "C,…", value_delimiter = ',', help_heading = "Data")]
    pub drop: Vec<String>,
    /// Columns of numbers, to be bucketed; all others are ids
    #[arg(long, value_name = "C,…", value_delimiter = ',', help_heading = "Data")]
    pub numeric: Vec<String>,
    /// Columns of |-separated lists
    #[arg(long, value_name = "C,…", value_delimiter = ',', help_heading = "Data")]
    pub multi: Vec<String>,
    /// The rows to score [default: the last tenth of DATA]
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    pub test: Option<PathBuf>,

    /// The kind of model
    #[arg(long, value_enum, default_value = "deepfm", help_heading = "Model")]
    pub model: ModelName,
    /// The width of an embedding
    #[arg(long, default_value_t = 16, value_parser = within(1..=1024), help_heading = "Model")]
    pub dim: usize,
    /// The widths of the MLP's layers
    #[arg(long, value_name = "W,…", default_value = "400,400", value_delimiter = ',', value_parser = within(1..=16_384), help_heading = "Model")]
    pub hidden: Vec<usize>,
    /// Examples in a step, over all workers
    #[arg(long, default_value_t = 256, value_parser = within(1..=1 << 20), help_heading = "Model")]
    pub batch: usize,
    /// Passes over the training rows
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..), help_heading = "Model")]
    pub epochs: u64,
    /// The seed of the initial weights and of the shuffle
    #[arg(long, default_value_t = 0, help_heading = "Model")]
    pub seed: u64,
    /// Adagrad's learning rate, for rows
    #[arg(long, value_name = "RATE", default_value_t = 0.02, value_parser = positive, help_heading = "Model")]
    pub row_lr: f64,
    /// Adam's learning rate, for dense weights
    #[arg(long, value_name = "RATE", default_value_t = 0.001, value_parser = positive, help_heading = "Model")]
    pub dense_lr: f64,

    /// The folder to save in: at the end, and after Ctrl-C or SIGTERM
    #[arg(long, value_name = "DIR", help_heading = "Checkpoints")]
    pub out: Option<PathBuf>,
    /// Also save after every so many steps
    #[arg(long, value_name = "STEPS", requires = "out", value_parser = clap::value_parser!(u64).range(1..), help_heading = "Checkpoints")]
    pub checkpoint_every: Option<u64>,
    /// How many of the newest checkpoints stay
    #[arg(long, value_name = "N", default_value_t = 3, requires = "out", value_parser = within(1..=1 << 20), help_heading = "Checkpoints")]
    pub keep_checkpoints: usize,
    /// Go on from the newest good checkpoint in --out, if there is one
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

    /// Give an id a row only once this many steps have had it
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1 << 24), help_heading = "Memory")]
    pub min_count: u32,
    /// Forget a row that this many steps in a row have not had
    #[arg(long, value_name = "STEPS", value_parser = clap::value_parser!(u32).range(1..=1 << 30), help_heading = "Memory")]
    pub max_age: Option<u32>,
    #[command(flatten)]
    pub memory: MemoryFlags,

    #[command(flatten)]
    pub job: JobFlags,
    /// Compute threads for each worker [default: its share of the cores]
    #[arg(long, value_name = "PER_WORKER", value_parser = within(1..=1024))]
    pub threads: Option<usize>,
    /// The type that gradients and rows travel as; 16 bits halve the traffic and round the values
    #[arg(long, value_enum, value_name = "TYPE", default_value = "f32")]
    pub wire: Wire,
}
