//! The commands of `rowferry bench`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, Subcommand};

use super::data::DataFlags;
use super::job::{JobFlags, within};
use super::serve::SpillFlags;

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
    /// Time parsing a log and reading it for one epoch, with one thread on each worker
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
#[command(mut_arg("workers", |flag| flag.help("Worker processes to start [default: 2]")))]
pub(crate) struct BenchAllreduce {
    /// Print one JSON object for each measurement
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Args)]
#[command(mut_arg("servers", |flag| flag.help("Parameter servers to start [default: 1]")))]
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
    /// The steps before those
    #[arg(long, default_value_t = 3, value_parser = within(1..=1000))]
    pub warm_up: usize,
    /// Draw all ids equally often, and not by Zipf's law
    #[arg(long)]
    pub uniform: bool,
    /// Afterwards, save the table in this folder and load it again
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub memory: SpillFlags,
    #[command(flatten)]
    pub job: JobFlags,
}

#[derive(Args)]
pub(crate) struct BenchRead {
    /// Files or folders, as for `train`
    #[arg(required_unless_present = "test")]
    pub data: Vec<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub reading: DataFlags,
    #[command(flatten)]
    pub job: JobFlags,
}
