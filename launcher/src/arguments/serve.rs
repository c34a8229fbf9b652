//! The flags of `rowferry serve` and `score`, and the caps on memory that other commands have too.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use rowferry_pserver::check_spill_dir;

use super::data::ModelFlags;
use super::job::within;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum WhenFullName {
    /// Fail the step, and change no row
    Refuse,
    /// Drop rows that have not been updated for long
    Evict,
    /// Move rows that have not been read for long to --spill-dir; no result changes
    Spill,
}

#[derive(Args)]
#[command(next_help_heading = "Memory")]
pub(crate) struct MemoryFlags {
    /// The most memory for rows, their optimizer state and their index, such as 8GiB
    #[arg(long, value_name = "SIZE")]
    pub max_memory: Option<ByteSize>,
    /// What happens at --max-memory [default: spill with --spill-dir, and otherwise refuse]
    #[arg(long, value_enum, requires = "max_memory")]
    when_full: Option<WhenFullName>,
    /// A folder on a local disk, for the rows that do not fit in memory
    #[arg(long, value_name = "DIR", required_if_eq("when_full", "spill"))]
    pub spill_dir: Option<PathBuf>,
}

impl MemoryFlags {
    pub(crate) fn when_full(&self) -> WhenFullName {
        let default =
            if self.spill_dir.is_some() { WhenFullName::Spill } else { WhenFullName::Refuse };
        self.when_full.unwrap_or(default)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Some(dir) = &self.spill_dir else { return Ok(()) };
        ensure!(
            self.when_full() == WhenFullName::Spill,
            "--spill-dir is only for --when-full spill; drop one of them"
        );
        check_spill_dir(dir).map_err(anyhow::Error::msg)
    }
}

/// A cap that can only spill.
#[derive(Args)]
#[command(next_help_heading = "Memory")]
pub(crate) struct SpillFlags {
    /// The most memory for rows and their index, such as 8GiB
    #[arg(long, value_name = "SIZE", requires = "spill_dir")]
    max_memory: Option<ByteSize>,
    /// A folder on a local disk, for the rows that do not fit in memory
    #[arg(long, value_name = "DIR", requires = "max_memory")]
    spill_dir: Option<PathBuf>,
}

impl SpillFlags {
    pub(crate) fn cap(&self) -> Option<(u64, &Path)> {
        Some((self.max_memory?.as_u64(), self.spill_dir.as_deref()?))
    }
}

/// Where a server listens, and who may call it.
#[derive(Args)]
pub(crate) struct ListenFlags {
    /// Where to listen, such as 127.0.0.1:7164; port 0 takes a free one
    #[arg(long, value_name = "ADDR")]
    pub listen: String,
    /// A file with the token that clients must show
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Listen beyond loopback with no token, so that anyone there can use the server
    #[arg(long, conflicts_with = "token_file")]
    pub allow_unauthenticated: bool,
    /// Use TLS, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// The least severe log lines to show: error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log: tracing::Level,
}

#[derive(Args)]
pub(crate) struct Score {
    #[command(flatten)]
    pub model: ModelFlags,
    /// Take up each newer model in the folder, also while its run is still training
    #[arg(long)]
    pub follow: bool,
    /// The requests that are scored at once [default: one for each core]
    #[arg(long, value_name = "N", value_parser = within(1..=1024))]
    pub threads: Option<usize>,
    #[command(flatten)]
    pub server: ListenFlags,
    #[command(flatten)]
    pub memory: SpillFlags,
}

#[derive(Args)]
pub(crate) struct Serve {
    #[command(flatten)]
    pub server: ListenFlags,
    /// A file with a second token, which lets clients read rows and change nothing
    #[arg(long, value_name = "FILE", requires = "token_file")]
    pub read_token_file: Option<PathBuf>,
    /// Keep the rows here while the server is stopped, and let jobs save and load checkpoints below it
    #[arg(long, value_name = "DIR")]
    pub checkpoint_root: Option<PathBuf>,
    /// What the server finds its rows by when it starts again [default: HOST-PORT]
    #[arg(long, requires = "checkpoint_root", value_parser = plain_name)]
    pub name: Option<String>,
    /// Stand in for a PaddlePaddle Fluid server, with the job that this JSON file describes
    #[arg(long, value_name = "CONFIG", conflicts_with_all = ["token_file", "tls_cert", "metrics", "max_memory", "spill_dir", "timeline", "name"])]
    pub paddle: Option<PathBuf>,
    /// Compute threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = within(1..=1024), conflicts_with = "paddle")]
    pub threads: Option<usize>,
    /// Serve Prometheus metrics at http://ADDR/metrics
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<String>,
    /// Write a Chrome trace of this server's calls and work; it may be a job's file too
    #[arg(long, value_name = "FILE")]
    pub timeline: Option<PathBuf>,
    #[command(flatten)]
    pub memory: MemoryFlags,
}

/// It becomes part of a path.
fn plain_name(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if (1..=128).contains(&text.len()) && text.chars().all(is_plain) {
        return Ok(text.to_owned());
    }
    Err("expected up to 128 letters, digits, dots, hyphens and underscores")
}
