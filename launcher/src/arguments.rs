//! The command line.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use rowferry::Collective;

/// Distributed training of models with huge embedding tables.
#[derive(Parser)]
#[command(name = "rowferry", version)]
pub(crate) struct Arguments {
    /// Be one rank of the job that the same arguments started.
    #[arg(long, hide = true)]
    pub as_rank: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Train a click model on a log, and score it on held-out rows
    #[command(
        after_help = "Examples:\n  rowferry train --demo -n 2\n  rowferry train clicks.csv --label click -n 4"
    )]
    Train(Box<Train>),
    /// Start a program as the ranks of one job on this host
    #[command(
        after_help = "Example:\n  rowferry run -n 4 --servers 1 -- ./my-trainer --its-own-flag"
    )]
    Run(Run),
    /// Show what this machine offers, and the route that follows; also works under mpirun
    #[command(after_help = "Examples:\n  rowferry doctor\n  mpirun -n 8 rowferry doctor")]
    Doctor,
    /// Measure speed on this machine
    #[command(subcommand)]
    Bench(Bench),
    /// Be one of the servers that `--servers` starts.
    #[command(hide = true)]
    Shard,
}

fn within(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value: &f64| value.is_finite() && *value > 0.0)
        .ok_or("expected a number above 0")
}

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "Job")]
pub(crate) struct JobFlags {
    /// Worker processes to start [default: 1]
    #[arg(short = 'n', long, value_parser = within(1..=1024))]
    pub workers: Option<usize>,
    /// Parameter servers to start; with none, each worker holds a shard of the rows
    #[arg(long, value_name = "N", value_parser = within(0..=1024))]
    pub servers: Option<usize>,
    /// The route for dense gradients: auto, shm, mpi or pserver [default: auto]
    #[arg(long, value_name = "ROUTE")]
    pub collective: Option<Collective>,
    /// The longest wait for a peer that is alive [default: 1800]
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    pub timeout: Option<f64>,
}

#[derive(Args)]
pub(crate) struct Run {
    /// The program and its arguments
    #[arg(required_unless_present = "dry_run", trailing_var_arg = true)]
    pub program: Vec<OsString>,
    /// Print the plan and what would be started, and start nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Subcommand)]
pub(crate) enum Bench {
    /// Time an f32 sum from 4 KiB to 64 MiB, on 2 workers unless -n says otherwise
    #[command(after_help = "Example:\n  rowferry bench allreduce -n 4 --collective mpi")]
    Allreduce(BenchAllreduce),
}

#[derive(Args)]
pub(crate) struct BenchAllreduce {
    /// Print one JSON object for each measurement
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub job: JobFlags,
}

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

    #[command(flatten)]
    pub job: JobFlags,
    /// Compute threads for each worker [default: its share of the cores]
    #[arg(long, value_name = "PER_WORKER", value_parser = within(1..=1024))]
    pub threads: Option<usize>,
    /// The type that gradients travel as; 16 bits halve the traffic and round the values
    #[arg(long, value_enum, value_name = "TYPE", default_value = "f32")]
    pub wire: Wire,
}
