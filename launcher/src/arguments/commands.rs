//! The commands, with their examples.

use std::ffi::OsString;

use clap::{Args, Parser, Subcommand};

use super::bench::Bench;
use super::data::{Eval, Export, Predict};
use super::job::{JobFlags, within};
use super::serve::{Score, Serve};
use super::tables::Tables;
use super::train::{Inspect, Train};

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
        after_help = "Examples:\n  rowferry train --demo -n 2\n  rowferry train clicks.csv --label click --numeric price -n 4 --out model\n  rowferry train today.csv --init model --out newer-model"
    )]
    Train(Box<Train>),
    /// Print a model's score for each row, as CSV
    #[command(
        after_help = "Example:\n  rowferry predict model new.csv --keep user,item > scores.csv"
    )]
    Predict(Predict),
    /// Measure a model on rows that have labels
    #[command(after_help = "Example:\n  rowferry eval model yesterday.parquet --json")]
    Eval(Eval),
    /// Serve a model's scores over HTTP
    #[command(
        after_help = "Example:\n  rowferry score model --listen 127.0.0.1:8080 --follow\n  curl 127.0.0.1:8080/v1/score -d '{\"rows\": [{\"user\": \"u1\", \"price\": 3.5}]}'"
    )]
    Score(Score),
    /// Write a model as Parquet and safetensors or as ONNX, for other tools
    #[command(
        after_help = "Examples:\n  rowferry export model exported\n  rowferry export model exported --format onnx"
    )]
    Export(Export),
    /// Start a program as the ranks of one job on this host
    #[command(
        after_help = "Example:\n  rowferry run -n 4 --servers 1 -- ./my-trainer --its-own-flag"
    )]
    Run(Run),
    /// Run a parameter server that outlives the jobs that connect to it
    #[command(
        after_help = "Example:\n  rowferry serve --listen 0.0.0.0:7164 --token-file token --max-memory 64GiB --when-full evict"
    )]
    Serve(Serve),
    /// List, save or drop the tables of running servers
    #[command(
        after_help = "Examples:\n  rowferry tables list --connect 127.0.0.1:7164\n  rowferry tables save backups/monday --connect 127.0.0.1:7164\n  rowferry tables drop embeddings --connect 127.0.0.1:7164"
    )]
    Tables(Tables),
    /// Show how data would be read and the memory to train on it; or show and verify checkpoints
    #[command(
        after_help = "Examples:\n  rowferry inspect clicks.csv --label click\n  rowferry inspect model"
    )]
    Inspect(Box<Inspect>),
    /// Show what this machine offers, and the route that follows; also works under mpirun
    #[command(after_help = "Examples:\n  rowferry doctor\n  mpirun -n 8 rowferry doctor")]
    Doctor,
    /// Measure speed on this machine
    #[command(subcommand, after_help = "Example:\n  rowferry bench allreduce")]
    Bench(Bench),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "Example:\n  source <(rowferry completions bash)")]
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
    /// Be one of the servers that `--servers` starts.
    #[command(hide = true)]
    Shard,
    /// Become a program, as one of the ranks that `run` starts through `mpirun`.
    #[command(hide = true)]
    Rank {
        #[arg(required = true, last = true)]
        program: Vec<OsString>,
    },
}

#[derive(Args)]
pub(crate) struct Run {
    /// The program and its arguments
    #[arg(required_unless_present = "dry_run", trailing_var_arg = true)]
    pub program: Vec<OsString>,
    /// Print the plan and what would be started, and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Start the job again after a failure, up to this many times
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub max_restarts: u32,
    /// After the loss of a worker, restart with one fewer, down to this many
    #[arg(long, value_name = "N", requires = "max_restarts", value_parser = within(1..=1024))]
    pub min_workers: Option<usize>,
    #[command(flatten)]
    pub job: JobFlags,
}
