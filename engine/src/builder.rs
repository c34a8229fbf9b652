//! The choices that are made before a job starts.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::bootstrap::variables::{self, Environment};
use crate::bootstrap::{self, Ticket};
use crate::{Collective, Error, Job, Result, Servers};

/// The longest wait for a peer that is alive, unless another is set.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// Longer than any job, and short enough for every clock's arithmetic.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub collective: Collective,
    pub timeout: Duration,
    pub is_cpu_only: bool,
    pub servers: Option<Servers>,
    pub timeline: Option<PathBuf>,
}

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
#[derive(Clone)]
#[must_use]
pub struct JobBuilder {
    settings: Settings,
    flags: Flags,
    pub(crate) ticket: Option<Ticket>,
}

/// What one of rowferry's own commands has settled, whatever the environment says.
#[derive(Clone, Default)]
pub struct Flags {
    /// In seconds.
    pub timeout: Option<f64>,
    /// `Some(None)` for a command that must leave a job's timeline alone.
    pub timeline: Option<Option<PathBuf>>,
}

impl Flags {
    /// A builder that obeys them.
    pub fn builder(self) -> JobBuilder {
        JobBuilder { flags: self, ..JobBuilder::default() }
    }
}

impl Default for JobBuilder {
    fn default() -> Self {
        Self {
            settings: Settings {
                collective: Collective::Auto,
                timeout: DEFAULT_TIMEOUT,
                is_cpu_only: false,
                servers: None,
                timeline: None,
            },
            flags: Flags::default(),
            ticket: None,
        }
    }
}

impl JobBuilder {
    /// The route for dense gradients. Anything but [`Collective::Auto`] never falls back.
    pub fn collective(mut self, collective: Collective) -> Self {
        self.settings.collective = collective;
        self
    }

    /// The longest wait for a peer that is alive: 30 minutes unless set. A dead or frozen peer is
    /// found within seconds whatever this says.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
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

    /// Writes what this process computes, calls and waits for to a Chrome trace, which all processes
    /// of the job share. It replaces the timeline of an earlier job, and no other file.
    pub fn timeline(mut self, file: impl Into<PathBuf>) -> Self {
        self.settings.timeline = Some(file.into());
        self
    }

    /// Makes a job whose ranks are threads of this process. Call [`init`](Self::init) on each of
    /// the builders, each on a thread of its own.
    pub fn into_ranks(self, ranks: usize) -> Result<Vec<Self>> {
        let builder = |ticket| Self { ticket: Some(ticket), ..self.clone() };
        Ok(Ticket::for_threads(ranks)?.into_iter().map(builder).collect())
    }

    /// Joins the job, and returns once all its processes have.
    pub fn init(self) -> Result<Job> {
        let settings = self.settings()?;
        bootstrap::join(self.ticket, &settings).map(Job::new)
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        let collective =
            Environment::REAL.read(variables::COLLECTIVE)?.unwrap_or(self.settings.collective);
        let seconds = self.flags.timeout.or(Environment::REAL.read(variables::TIMEOUT)?);
        let seconds: f64 = seconds.unwrap_or(self.settings.timeout.as_secs_f64());
        if seconds.is_nan() || seconds <= 0.0 {
            return Err(Error::invalid(format!(
                "the timeout is {seconds} s, but must be more than 0"
            )));
        }
        let timeout = Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT.as_secs_f64()));
        // A path need not be text.
        let timeline = std::env::var_os(variables::TIMELINE).filter(|path| !path.is_empty());
        let timeline = timeline.map(PathBuf::from).or(self.settings.timeline.clone());
        Ok(Settings {
            collective,
            timeout,
            is_cpu_only: self.settings.is_cpu_only && collective != Collective::Nccl,
            servers: Servers::from_environment_or(self.settings.servers.clone())?,
            timeline: self.flags.timeline.clone().unwrap_or(timeline),
        })
    }
}

impl fmt::Debug for JobBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JobBuilder").field(&self.settings).finish()
    }
}
