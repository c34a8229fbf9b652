//! The command line.

mod bench;
mod data;
mod serve;
mod tables;
mod train;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::Context;
pub(crate) use bench::{
    Bench, BenchAllreduce, BenchCheckpoint, BenchKernels, BenchRead, BenchRows,
};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};
pub(crate) use data::{DataFlags, Eval, Export, Inspect, Predict};
use rowferry_cluster::{Collective, Settings};
pub(crate) use serve::{MemoryFlags, Serve, WhenFullName};
pub(crate) use tables::{Tables, TablesAction};
pub(crate) use train::{Train, Wire};

use crate::token;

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
    /// Write a model as safetensors and Parquet, for other tools
    #[command(after_help = "Example:\n  rowferry export model exported")]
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

fn within(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number: Option<f64> = text.parse().ok();
    number.filter(|number| number.is_finite() && *number > 0.0).ok_or("expected a number above 0")
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Job")]
pub(crate) struct JobFlags {
    /// Worker processes to start [default: 1]
    #[arg(short = 'n', long, value_parser = within(1..=1024))]
    pub workers: Option<usize>,
    /// Parameter servers to start; with none, each worker holds a shard of the rows
    #[arg(long, value_name = "N", value_parser = within(0..=1024))]
    pub servers: Option<usize>,
    /// Keep the rows on these running servers, listed in the same order every time
    #[arg(long, value_name = "ADDR,…", value_delimiter = ',', conflicts_with = "servers")]
    pub connect: Vec<String>,
    /// A file with the token of those servers
    #[arg(long, value_name = "FILE", requires = "connect")]
    pub token_file: Option<PathBuf>,
    /// Use TLS to those servers, and trust the authority in this PEM file
    #[arg(long, value_name = "FILE", requires = "connect")]
    pub tls_ca: Option<PathBuf>,
    /// The route for dense gradients: auto, shm, mpi, pserver or nccl [default: auto]
    #[arg(long, value_name = "ROUTE")]
    pub collective: Option<Collective>,
    /// The longest wait for a peer that is alive [default: 1800]
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    pub timeout: Option<f64>,
    /// Compute threads for each worker [default: its share of the cores]
    #[arg(long, value_name = "PER_WORKER", value_parser = within(1..=1024))]
    pub threads: Option<usize>,
    /// Write a Chrome trace of every process's compute, collectives, calls and waits
    #[arg(long, value_name = "FILE")]
    pub timeline: Option<PathBuf>,
    /// The commands that can resume have a flag for this.
    #[arg(skip)]
    pub max_restarts: u32,
    /// Whether the command's plan is about GPUs too.
    #[arg(skip)]
    pub seeks_gpus: bool,
    /// Whether the command has nothing to show in a timeline, and so must not replace one.
    #[arg(skip)]
    pub has_no_timeline: bool,
}

impl JobFlags {
    pub(crate) fn settings(&self) -> anyhow::Result<Settings> {
        let Self { connect, token_file, tls_ca, .. } = self;
        Ok(Settings {
            collective: self.collective,
            timeout: self.timeout,
            threads: self.threads,
            is_cpu_only: !self.seeks_gpus,
            servers: token::servers(connect, token_file.as_deref(), tls_ca.as_deref())?,
            timeline: self.timeline.clone(),
        })
    }

    /// Takes the route from the environment, unless a flag names it. The two must not differ.
    pub(crate) fn with_environment(mut self) -> anyhow::Result<Self> {
        let name = rowferry_cluster::variables::COLLECTIVE;
        let Some(text) = std::env::var(name).ok().filter(|text| !text.is_empty()) else {
            return Ok(self);
        };
        let inherited: Collective =
            text.trim().parse().with_context(|| format!("{name} is {text:?}"))?;
        let flag = *self.collective.get_or_insert(inherited);
        anyhow::ensure!(
            flag == inherited,
            "--collective is {flag}, but {name} is {inherited}; drop one"
        );
        Ok(self)
    }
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
    #[command(flatten)]
    pub job: JobFlags,
}
