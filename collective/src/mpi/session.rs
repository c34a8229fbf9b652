//! A running MPI, and the threads that may call it.

use std::path::Path;
use std::sync::Arc;
use std::thread::ThreadId;
use std::time::Duration;

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::binding::{Binding, Lifecycle, MpiFamily};
use super::watchdog::Watchdog;
use crate::{CollectiveError, Result};

/// An MPI library that has been found. Nothing has been started.
pub struct MpiLibrary {
    binding: Box<dyn Binding>,
}

impl MpiLibrary {
    /// The library at `path`; else the one that is loaded already; else the first of `families`
    /// that is installed. A build with the `mpi` feature always has its own.
    pub fn find(path: Option<&Path>, families: &[MpiFamily]) -> Result<Self, String> {
        #[cfg(feature = "mpi")]
        if path.is_none() {
            return Ok(Self { binding: Box::new(super::linked::Linked::default()) });
        }
        let library = Self { binding: super::search::find(path, families)? };
        match library.family() {
            Some(_) => Ok(library),
            None => Err(format!(
                "{} is neither Open MPI nor MPICH; build with `--features mpi`",
                library.name()
            )),
        }
    }

    /// Such as `Open MPI v4.1.4`.
    pub fn name(&self) -> String {
        let version = self.binding.version();
        let first = version.split([',', '\n', '\0']).next().unwrap_or_default();
        first.split_whitespace().filter(|word| *word != "Version:").collect::<Vec<_>>().join(" ")
    }

    /// Its family, if it is one of the two.
    pub fn family(&self) -> Option<MpiFamily> {
        MpiFamily::named_in(&self.binding.version())
    }

    /// Starts MPI, or joins it if the program has. Every rank must call this.
    pub fn start(self, timeout: Duration) -> Result<Mpi> {
        let state = self.binding.state();
        if state == Lifecycle::Finalized {
            return Err(CollectiveError::Invalid(
                "MPI has ended in this process and cannot start again; run one job in each \
                 process, or start MPI yourself before the first"
                    .to_owned(),
            ));
        }
        let mut thread = None;
        if state != (Lifecycle::Running { allows_any_thread: false }) {
            let pool = ThreadPoolBuilder::new().num_threads(1).thread_name(|_| "rf-mpi".to_owned());
            thread = Some(pool.build().map_err(CollectiveError::no_thread)?);
        }
        let watchdog = Watchdog::start(timeout)?;
        let mut mpi = Mpi {
            binding: self.binding,
            thread,
            is_direct: false,
            joining_thread: std::thread::current().id(),
            watchdog,
            rank: 0,
            size: 0,
        };
        (mpi.is_direct, (mpi.rank, mpi.size)) = mpi.guarded("starting MPI", |binding| {
            let is_direct = state != Lifecycle::NotStarted || binding.initialize()?;
            binding.join().map(|place| (is_direct, place))
        })?;
        Ok(mpi)
    }
}

/// This process's place in a running MPI.
///
/// Dropping it makes no MPI call, since those are collective and a failed job must not wait.
pub struct Mpi {
    binding: Box<dyn Binding>,
    /// Starts and ends MPI, which must be done on one thread. Absent when the program started MPI
    /// for its own threads only.
    thread: Option<ThreadPool>,
    /// Whether collectives call MPI on their caller's thread.
    is_direct: bool,
    joining_thread: ThreadId,
    pub(super) watchdog: Arc<Watchdog>,
    rank: usize,
    size: usize,
}

/// Runs `calls` on MPI's thread, if it has one.
fn on_thread<T: Send>(thread: Option<&ThreadPool>, calls: impl FnOnce() -> T + Send) -> T {
    let Some(thread) = thread else { return calls() };
    let (done, outcome) = std::sync::mpsc::sync_channel(1);
    let outcome = thread.in_place_scope(|scope| {
        scope.spawn(move |_| drop(done.send(calls())));
        crate::receive(&outcome, Duration::MAX)
    });
    outcome.expect("the scope passes on a panic, which alone drops the sender early")
}

impl Mpi {
    /// This process's rank in `MPI_COMM_WORLD`.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The size of `MPI_COMM_WORLD`.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Replaces `message` with rank 0's, which has the same length.
    pub fn announce(&mut self, message: &mut [u8]) -> Result<()> {
        // This may wait long, and the caller must notice signals meanwhile.
        let is_direct = std::mem::take(&mut self.is_direct);
        let sent =
            self.guarded("finding rank 0 through MPI", |binding| binding.broadcast(0, message));
        self.is_direct = is_direct;
        sent
    }

    /// Ends this process's use of MPI. If the program started MPI, it keeps running.
    pub fn leave(&mut self) -> Result<()> {
        self.check_thread()?;
        self.is_direct = false;
        self.guarded("ending MPI", |binding| binding.leave())
    }

    pub(super) fn allows_any_thread(&self) -> bool {
        self.thread.is_some()
    }

    /// Refuses a call that MPI's threading level may not allow.
    pub(super) fn check_thread(&self) -> Result<()> {
        if self.thread.is_some() || std::thread::current().id() == self.joining_thread {
            return Ok(());
        }
        Err(CollectiveError::Invalid(
            "the program started MPI without MPI_THREAD_MULTIPLE, so only the thread that joined the \
             job may call collectives"
                .to_owned(),
        ))
    }

    /// Runs `calls` where MPI may be called.
    pub(super) fn run<T: Send>(&mut self, calls: impl FnOnce(&mut dyn Binding) -> T + Send) -> T {
        let calls = || calls(self.binding.as_mut());
        on_thread(self.thread.as_ref().filter(|_| !self.is_direct), calls)
    }

    /// Runs `calls` that cannot be cancelled.
    pub(super) fn guarded<T: Send>(
        &mut self,
        what: &'static str,
        calls: impl FnOnce(&mut dyn Binding) -> T + Send,
    ) -> T {
        self.watchdog.clone().guard(what, || self.run(calls))
    }
}
