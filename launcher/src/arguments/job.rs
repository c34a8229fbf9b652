//! The flags of every command that runs as a job, and parsers for numbers.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use clap::builder::RangedU64ValueParser;
use rowferry_cluster::variables::CONNECT;
use rowferry_cluster::{Collective, Settings};

use crate::token;

pub(super) fn within(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

pub(super) fn positive(text: &str) -> Result<f64, &'static str> {
    let number: Option<f64> = text.parse().ok();
    number.filter(|number| number.is_finite() && *number > 0.0).ok_or("expected a number above 0")
}

pub(super) fn not_negative(text: &str) -> Result<f64, &'static str> {
    let number: Option<f64> = text.parse().ok();
    number.filter(|number| (0.0..1e30).contains(number)).ok_or("expected a number from 0")
}

pub(super) fn share(text: &str) -> Result<f64, &'static str> {
    let number: Option<f64> = text.parse().ok();
    number
        .filter(|&it| (0.0..1.0).contains(&(it as f32)))
        .ok_or("expected a share from 0 to below 1, such as 0.2")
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
    /// Keep each shard on this many servers, 1 or 2; with 2, the job outlives the loss of a server [default: 1]
    #[arg(long, value_name = "N", value_parser = within(1..=2))]
    pub replicas: Option<usize>,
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
    #[arg(skip)]
    pub min_workers: Option<usize>,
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
            gpu: None,
            servers: token::servers(connect, token_file.as_deref(), tls_ca.as_deref())?,
            replicas: self.replicas,
            timeline: self.timeline.clone(),
        })
    }

    /// The servers that a launcher starts.
    pub(crate) fn own_servers(&self) -> usize {
        let connects =
            !self.connect.is_empty() || std::env::var(CONNECT).is_ok_and(|it| !it.is_empty());
        self.servers.unwrap_or(if self.replicas == Some(2) && !connects { 2 } else { 0 })
    }

    /// Takes the replicas and the route from the environment, unless a flag names them. The routes
    /// must not differ.
    pub(crate) fn with_environment(mut self) -> anyhow::Result<Self> {
        // A bad variable is reported here, once, and not by every rank.
        let inherited = Settings::default().with_environment()?;
        self.replicas = self.replicas.or(inherited.replicas);
        anyhow::ensure!(
            self.replicas != Some(2) || self.servers.is_none_or(|servers| servers >= 2),
            "--replicas 2 needs at least 2 servers; raise --servers, or leave it out"
        );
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
