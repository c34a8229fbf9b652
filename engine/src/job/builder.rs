//! The choices that are made before a job starts.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use rowferry_cluster::{Credentials, Settings};

use super::handle::Job;
use crate::{Collective, Result, Servers};

/// Options for joining a job. A launcher's flags and `ROWFERRY_*` variables override them.
///
/// ```
/// use rowferry::{Job, JobBuilder, ReduceOp, Result};
///
/// fn rank_main(builder: JobBuilder) -> Result<()> {
///     let job = builder.init()?;
///     let mut sum = [job.rank() as i64];
///     job.allreduce(&mut sum, ReduceOp::Sum)?;
///     assert_eq!(sum, [1 + 2]);
///     job.finish()
/// }
///
/// let ranks = Job::builder().timeout(std::time::Duration::from_secs(60)).into_ranks(3)?;
/// let threads: Vec<_> = ranks.into_iter().map(|it| std::thread::spawn(|| rank_main(it))).collect();
/// threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct JobBuilder {
    settings: Settings,
    credentials: Option<Credentials>,
}

/// Joins the job of `credentials`, or else the one that the environment names, with just `settings`.
pub fn join(credentials: Option<Credentials>, settings: &Settings) -> Result<Job> {
    rowferry_cluster::join(credentials, settings).map(Job::new)
}

impl Job {
    /// Joins the job that this process was started in. With no launcher, it is a job of one.
    pub fn init() -> Result<Self> {
        Self::builder().init()
    }

    /// Joins with options.
    pub fn builder() -> JobBuilder {
        JobBuilder::default()
    }
}

impl JobBuilder {
    /// The route for dense gradients. Anything but [`Collective::Auto`] never falls back.
    pub fn collective(mut self, collective: Collective) -> Self {
        self.settings.collective = Some(collective);
        self
    }

    /// The longest wait for a peer that is alive: 30 minutes unless set. A dead or frozen peer is
    /// found within seconds whatever this says.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout.as_secs_f64());
        self
    }

    /// The number of compute threads, which this rank's kernels and its shard share. Unless set, it
    /// is an even share of the cores.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = Some(threads);
        self
    }

    /// Leaves the GPUs alone unless [`Collective::Nccl`] is asked for. Finding them starts the CUDA
    /// driver, which takes a moment.
    pub fn cpu_only(mut self, is_cpu_only: bool) -> Self {
        self.settings.is_cpu_only = is_cpu_only;
        self
    }

    /// Keeps the tables on servers that are running already, where they outlive the job.
    pub fn connect(mut self, servers: Servers) -> Self {
        self.settings.servers = Some(servers);
        self
    }

    /// Keeps each shard on this many servers, 1 or 2. With 2, the job goes on when a server is lost,
    /// and [`Checkpoints::rescue`](crate::Checkpoints::rescue) can save when a rank is. It needs
    /// [`connect`](Self::connect) with at least two servers, or `rowferry run --replicas 2`.
    pub fn replicas(mut self, replicas: usize) -> Self {
        self.settings.replicas = Some(replicas);
        self
    }

    /// Writes what this process computes, calls and waits for to a Chrome trace, which all processes
    /// of the job share. It replaces the timeline of an earlier job, and no other file.
    pub fn timeline(mut self, file: impl Into<PathBuf>) -> Self {
        self.settings.timeline = Some(file.into());
        self
    }

    /// Makes a job whose ranks are threads of this process. Call [`init`](Self::init) on each of
    /// the builders, each on a thread of its own.
    pub fn into_ranks(self, ranks: usize) -> Result<Vec<Self>> {
        let builder = |credentials| Self { credentials: Some(credentials), ..self.clone() };
        Ok(Credentials::for_threads(ranks)?.into_iter().map(builder).collect())
    }

    /// Joins the job, and returns once all its processes have.
    pub fn init(self) -> Result<Job> {
        join(self.credentials, &self.settings.with_environment()?)
    }
}

impl fmt::Debug for JobBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JobBuilder").field(&self.settings).finish()
    }
}
