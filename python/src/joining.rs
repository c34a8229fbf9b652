//! A job that this process is about to join.

use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rowferry::internal::bindings;
use rowferry::{Collective, JobBuilder};

use crate::job::Job;
use crate::rank::{Rank, exception, invalid, raised};

const SIGNAL_POLL: Duration = Duration::from_millis(50);

#[pyclass]
pub(crate) struct Joining(JobBuilder);

/// What started this process. With `torchrun across hosts`, only torch's store can join the ranks.
#[pyfunction]
pub(crate) fn launcher() -> PyResult<Option<String>> {
    if bindings::is_torchrun_across_hosts().map_err(raised)? {
        return Ok(Some("torchrun across hosts".to_owned()));
    }
    Ok(rowferry::internal::Launcher::detect()
        .map_err(raised)?
        .map(|(launcher, _)| launcher.to_string()))
}

#[pymethods]
impl Joining {
    #[new]
    #[pyo3(signature = (collective, timeout, is_cpu_only = false))]
    fn new(collective: Option<&str>, timeout: Option<f64>, is_cpu_only: bool) -> PyResult<Self> {
        let collective: Collective = collective.unwrap_or("auto").parse().map_err(raised)?;
        let builder = rowferry::Job::builder().collective(collective).cpu_only(is_cpu_only);
        match timeout {
            None => Ok(Self(builder)),
            Some(seconds) if seconds > 0.0 => Ok(Self(
                builder.timeout(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
            )),
            Some(seconds) => {
                Err(invalid(format!("the timeout is {seconds} s, but must be more than 0")))
            }
        }
    }

    /// Makes this process rank 0, and returns what the others need for `accept`.
    fn host(&mut self, size: usize, is_one_host: bool) -> PyResult<String> {
        bindings::host(&mut self.0, size, is_one_host).map_err(raised)
    }

    fn accept(&mut self, rank: usize, size: usize, invitation: &str) {
        bindings::accept(&mut self.0, rank, size, invitation);
    }

    /// There is no job to abort yet, so the joining runs on a thread that Ctrl-C can leave behind.
    fn join(&self, py: Python<'_>) -> PyResult<Job> {
        let ((sender, receiver), builder) = (sync_channel(1), self.0.clone());
        std::thread::Builder::new().spawn(move || drop(sender.send(builder.init())))?;
        let receiver = Mutex::new(receiver);
        loop {
            match py.detach(|| receiver.lock().recv_timeout(SIGNAL_POLL)) {
                Ok(job) => return Ok(Job::new(Rank::new(job.map_err(raised)?))),
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(exception("Error", "joining the job panicked"));
                }
            }
        }
    }
}
