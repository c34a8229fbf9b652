//! The command line.

mod data;
mod train;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::Context;
use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
pub(crate) use data::{BenchRead, DataFlags, Eval, Export, Inspect, Predict};
use rowferry::Collective;
pub(crate) use train::{Train, Wire};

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
    /// Write a Chrome trace of every process's compute, collectives, calls and waits
    #[arg(long, value_name = "FILE")]
    pub timeline: Option<PathBuf>,
    /// The commands that can resume have a flag for this.
    #[arg(skip)]
    pub max_restarts: u32,
    /// Whether the command's plan is about GPUs too.
    #[arg(skip)]
    pub seeks_gpus: bool,
}

impl JobFlags {
    /// Takes the route from the environment, unless a flag names it. The two must not differ.
    pub(crate) fn with_environment(mut self) -> anyhow::Result<Self> {
        let name = rowferry::internal::variables::COLLECTIVE;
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

#[derive(Subcommand)]
pub(crate) enum Bench {
    /// Time an f32 sum from 4 KiB to 64 MiB, on 2 workers unless -n says otherwise
    #[command(after_help = "Example:\n  rowferry bench allreduce -n 4 --collective mpi")]
    Allreduce(BenchAllreduce),
    /// Time a step of 106,496 ids, on 1 worker and 1 server unless the flags say otherwise
    #[command(after_help = "Example:\n  rowferry bench rows --dim 64")]
    Rows(BenchRows),
    /// Time a save and a load beside plain I/O of as many bytes, in one process
    #[command(after_help = "Example:\n  rowferry bench checkpoint --dir /scratch --size 2GB")]
    Checkpoint(BenchCheckpoint),
    /// Time the kernels on the first GPU, beside a plain copy there
    #[command(after_help = "Example:\n  rowferry bench kernels --dim 64")]
    Kernels(BenchKernels),
    /// Time counting, reading, hashing and shuffling a log, on one thread
    #[command(after_help = "Example:\n  rowferry bench read clicks.csv --label click")]
    Read(Box<BenchRead>),
}

#[derive(Args)]
pub(crate) struct BenchKernels {
    /// The width of a row
    #[arg(long, default_value_t = 64, value_parser = within(1..=1024))]
    pub dim: usize,
    /// The bytes that a kernel reads
    #[arg(long, default_value = "1GiB")]
    pub size: ByteSize,
    /// Print one JSON object for each kernel
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(crate) struct BenchCheckpoint {
    /// Where to write; it needs room for twice the size, and is left as it was
    #[arg(long, default_value = ".")]
    pub dir: PathBuf,
    /// The bytes of weights and optimizer state
    #[arg(long, default_value = "2GB")]
    pub size: ByteSize,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(crate) struct BenchAllreduce {
    /// Print one JSON object for each measurement
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Args)]
pub(crate) struct BenchRows {
    /// The width of a row
    #[arg(long, default_value_t = 16, value_parser = within(1..=1024))]
    pub dim: usize,
    /// The rows of the table
    #[arg(long, default_value_t = 10_000_000, value_parser = within(1..=1 << 31))]
    pub rows: usize,
    /// Declare the table with its height, as `nn.Embedding` has one
    #[arg(long)]
    pub bounded: bool,
    /// The steps to time
    #[arg(long, default_value_t = 20, value_parser = within(1..=1000))]
    pub steps: usize,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum WhenFullName {
    /// Fail the step, and change no row
    Refuse,
    /// Drop rows that have not been updated for long
    Evict,
}

#[derive(Args)]
#[command(next_help_heading = "Memory")]
pub(crate) struct MemoryFlags {
    /// The most memory for rows, their optimizer state and their index, such as 8GiB
    #[arg(long, value_name = "SIZE")]
    pub max_memory: Option<ByteSize>,
    /// What happens at --max-memory
    #[arg(long, value_enum, default_value = "refuse", requires = "max_memory")]
    pub when_full: WhenFullName,
}

#[derive(Args)]
pub(crate) struct Serve {
    /// Where to listen, such as 127.0.0.1:7164; port 0 takes a free one
    #[arg(long, value_name = "ADDR")]
    pub listen: String,
    /// A file with the token that clients must show
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Listen beyond loopback with no token, so that anyone there can read and change the rows
    #[arg(long, conflicts_with = "token_file")]
    pub allow_unauthenticated: bool,
    /// Use TLS, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Let jobs save and load checkpoints in this folder and below it
    #[arg(long, value_name = "DIR")]
    pub checkpoint_root: Option<PathBuf>,
    /// Stand in for a PaddlePaddle Fluid server, with the job that this JSON file describes
    #[arg(long, value_name = "CONFIG", conflicts_with_all = ["token_file", "tls_cert", "metrics", "max_memory"])]
    pub paddle: Option<PathBuf>,
    /// Serve Prometheus metrics at http://ADDR/metrics
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<String>,
    /// The least severe log lines to show: error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log: tracing::Level,
    #[command(flatten)]
    pub memory: MemoryFlags,
}
