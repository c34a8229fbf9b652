//! A job that this process is about to join.

use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rowferry_cluster::{Credentials, Placement, Settings};

use crate::job::Job;
use crate::rank::{Rank, exception, to_exception};

const SIGNAL_POLL: Duration = Duration::from_millis(50);

#[pyclass]
pub(crate) struct Joining {
    settings: Settings,
    credentials: Option<Credentials>,
}

/// What started this process. With `torchrun across hosts`, only torch's store can join the ranks.
#[pyfunction]
pub(crate) fn launcher() -> PyResult<Option<String>> {
    let Some(placement) = Placement::detect().map_err(to_exception)? else { return Ok(None) };
    if placement.needs_torch_store() {
        return Ok(Some("torchrun across hosts".to_owned()));
    }
    Ok(Some(placement.launcher.to_string()))
}

#[pymethods]
impl Joining {
    #[new]
    #[pyo3(signature = (collective, timeout, gpu = None, replicas = None))]
    fn new(
        collective: Option<&str>,
        timeout: Option<f64>,
        gpu: Option<usize>,
        replicas: Option<usize>,
    ) -> PyResult<Self> {
        let collective = collective.map(str::parse).transpose().map_err(to_exception)?;
        let settings = Settings { collective, timeout, gpu, replicas, ..Settings::default() };
        settings.checked_replicas().map_err(to_exception)?;
        settings.checked_timeout().map_err(to_exception)?;
        Ok(Self { settings, credentials: None })
    }

    /// Makes this process rank 0, and returns what the others need for `accept`.
    fn host(&mut self, size: usize, is_one_host: bool) -> PyResult<String> {
        let credentials = Credentials::for_first_rank(size, is_one_host).map_err(to_exception)?;
        Ok(self.credentials.insert(credentials).invitation())
    }

    fn accept(&mut self, rank: usize, size: usize, invitation: &str) {
        self.credentials = Some(Credentials::invited(rank, size, invitation));
    }

    /// There is no job to abort yet, so the joining runs on a thread that Ctrl-C can leave behind.
    fn join(&self, py: Python<'_>) -> PyResult<Job> {
        let (sender, receiver) = sync_channel(1);
        let settings = self.settings.clone().with_environment().map_err(to_exception)?;
        let credentials = self.credentials.clone();
        let join = move || drop(sender.send(rowferry::internal::join(credentials, &settings)));
        std::thread::Builder::new().spawn(join)?;
        let receiver = Mutex::new(receiver);
        let job = loop {
            match py.detach(|| receiver.lock().recv_timeout(SIGNAL_POLL)) {
                Ok(job) => break job.map_err(to_exception)?,
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(exception("Error", "joining the job panicked"));
                }
            }
        };
        Ok(Job { rank: Rank::new(job), rounds: Mutex::default() })
    }
}
