//! Calls into a job: without the GIL, ended by Ctrl-C, and with Python's exceptions.

use std::cell::Cell;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use rowferry::ErrorKind;
use rowferry_collective::with_signal_check;

/// How long a lone rank's call may go on after an interrupt, so that the job outlives it.
const GRACE: Duration = Duration::from_secs(10);

thread_local!(static IS_IN_CALL: Cell<bool> = const { Cell::new(false) });

/// An instance of a class in `rowferry._errors`.
pub(crate) fn exception(class: &str, message: impl Display) -> PyErr {
    Python::attach(|py| {
        let errors = py.import("rowferry._errors");
        let made = errors.and_then(|errors| errors.call_method1(class, (message.to_string(),)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub(crate) fn invalid(message: impl Display) -> PyErr {
    exception("InvalidError", message)
}

pub(crate) fn to_exception(error: rowferry::Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Invalid | ErrorKind::Mismatch => "InvalidError",
        ErrorKind::NonFinite => "NonFiniteError",
        ErrorKind::Full => "FullError",
        ErrorKind::Timeout => "StalledError",
        ErrorKind::Checkpoint => "CheckpointError",
        _ => "Error",
    };
    exception(class, error)
}

/// What all handles on one job share.
#[derive(Clone)]
pub(crate) struct Rank(Arc<Shared>);

struct Shared {
    job: rowferry::Job,
    /// Set once the program knows that the job has ended.
    is_over: AtomicBool,
    /// What a signal's handler has raised during the running call, and when.
    interruption: Mutex<Option<(PyErr, Instant)>>,
}

impl Rank {
    pub(crate) fn new(job: rowferry::Job) -> Self {
        let is_over = AtomicBool::new(false);
        Self(Arc::new(Shared { job, is_over, interruption: Mutex::default() }))
    }

    pub(crate) fn job(&self) -> &rowferry::Job {
        &self.0.job
    }

    /// Runs `call`. While it waits, Python's signal handlers run, and the call raises what they do. That
    /// ends a job of several ranks, which would no longer agree on how far they are.
    pub(crate) fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&rowferry::Job) -> rowferry::Result<T> + Send,
    ) -> PyResult<T> {
        if IS_IN_CALL.get() {
            return Err(invalid(
                "a signal handler cannot call rowferry; have the loop ask job.should_stop()",
            ));
        }
        let rank = self.clone();
        let outcome = py
            .detach(|| with_signal_check(move || rank.run_signal_handlers(), || call(self.job())));
        let interruption = self.0.interruption.lock().take();
        if outcome.is_err() && self.job().has_ended() {
            self.0.is_over.store(true, Relaxed);
        }
        match interruption {
            Some((error, _)) => Err(error),
            None => outcome.map_err(to_exception),
        }
    }

    fn run_signal_handlers(&self) {
        IS_IN_CALL.set(true);
        let handled =
            Python::attach(|py| py.check_signals().map_err(|error| (error.to_string(), error)));
        IS_IN_CALL.set(false);
        let mut interruption = self.0.interruption.lock();
        match (handled, &*interruption) {
            (Err((_, error)), None) if self.job().size() == 1 => {
                *interruption = Some((error, Instant::now()))
            }
            (Err((cause, error)), _) => {
                *interruption = Some((error, Instant::now()));
                self.abort(cause.trim_end_matches([':', ' ']));
            }
            (Ok(()), Some((_, since))) if since.elapsed() > GRACE => self.abort("interrupted"),
            (Ok(()), _) => {}
        }
    }

    pub(crate) fn finish(&self, py: Python<'_>) -> PyResult<()> {
        if self.0.is_over.swap(true, Relaxed) {
            return Ok(());
        }
        self.call(py, rowferry::Job::finish_shared)
    }

    pub(crate) fn abort(&self, cause: &str) {
        self.0.is_over.store(true, Relaxed);
        self.job().abort_shared(cause);
    }
}
