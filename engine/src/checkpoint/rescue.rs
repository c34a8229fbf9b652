//! A save by one rank alone, after the job has failed.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::folder::RESCUED;
use super::handle::{Checkpoints, check_has_all};
use super::manifest::Manifest;
use super::retention::Retention;
use super::save::Occasion;
use crate::step::Dense;
use crate::{Error, ErrorKind, Result};

/// How long another rank waits for the folder of a rank 0 that may be dying.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
const LOCK_POLL: Duration = Duration::from_millis(20);

impl Checkpoints {
    /// Saves the last step that this rank has committed, once a job with two
    /// [`replicas`](crate::JobBuilder::replicas) has failed. `step` and `extra` must be those of that step.
    ///
    /// Every rank that is left should call it. One of them saves, and gets `true`.
    ///
    /// ```no_run
    /// # let job = rowferry::Job::init()?;
    /// # let mut head = job.dense("head", &[0.0], rowferry::Optimizer::sgd(0.1))?;
    /// # fn one_step(_: &mut rowferry::Dense) -> rowferry::Result<()> { Ok(()) }
    /// let mut checkpoints = job.checkpoints("saved").resume(true).open()?;
    /// let first = checkpoints.load(&mut [&mut head])?.map_or(0, |saved| saved.step);
    /// for done in first..1000 {
    ///     if let Err(error) = one_step(&mut head) {
    ///         checkpoints.rescue(done, &[&head], b"")?;
    ///         return Err(error);
    ///     }
    /// }
    /// # Ok::<(), rowferry::Error>(())
    /// ```
    pub fn rescue(&mut self, step: u64, dense: &[&Dense], extra: &[u8]) -> Result<bool> {
        self.check_is_writable()?;
        check_has_all(&self.group, dense.iter().copied())?;
        let monitor = self.state.monitor();
        monitor.check_is_not_forked()?;
        if !self.state.can_be_rescued || !monitor.has_ended() {
            return Err(Error::invalid(
                "a rescue is for a job of several ranks and two replicas that has failed; use `save`",
            ));
        }
        if self.state.is_loading.load(Relaxed) || !self.state.lost_rows.lock().is_empty() {
            let why =
                "the job failed in a load, so its state is of no step; the last checkpoint stays";
            return Err(Error::new(ErrorKind::Checkpoint, why));
        }
        monitor.announce_rescue();
        if !self.claim()? {
            return Ok(false);
        }
        self.successor = Some(self.state.client().successor().map_err(Error::from_client)?);
        let dense: Vec<_> = dense.iter().map(|&dense| (dense, dense.own_arrays())).collect();
        let written = self.write(step, &dense, extra, Occasion::Last);
        if self.state.worker.plan.lock().is_connected() {
            let _ = self.call_shards(|client| client.leave(false));
        }
        self.successor = None;
        written.map(|()| true)
    }

    /// Whether this rank is the one to save. Another may be a step behind the rows that it leaves.
    fn claim(&mut self) -> Result<bool> {
        let has_folder = self.lock.is_some();
        let start = Instant::now();
        while self.lock.is_none() {
            match self.folder.take() {
                Ok(lock) => self.lock = Some(lock),
                Err(error) if error.kind() != ErrorKind::Invalid => return Err(error),
                Err(_) if start.elapsed() > LOCK_TIMEOUT || self.is_claimed() => return Ok(false),
                Err(_) => std::thread::sleep(LOCK_POLL),
            }
        }
        if self.is_claimed() {
            self.lock = None;
            return Ok(false);
        }
        if !has_folder {
            self.take_over()?;
        }
        let path = self.path().join(RESCUED);
        fs::write(&path, self.attempt()).map_err(Error::on_disk("write", &path)).map(|()| true)
    }

    fn attempt(&self) -> String {
        format!("{} {}\n", self.state.worker.run, self.state.worker.restarts)
    }

    fn is_claimed(&self) -> bool {
        fs::read_to_string(self.path().join(RESCUED)).is_ok_and(|found| found == self.attempt())
    }

    /// Finds out from the folder what only rank 0 knew.
    fn take_over(&mut self) -> Result<()> {
        self.folder.recover()?;
        let numbers = self.folder.numbers()?;
        let read = |&number: &u64| Manifest::read(&self.folder.path_of(number)).ok();
        self.best = numbers.iter().find_map(read).and_then(|newest| newest.best);
        self.next_number = numbers.first().map_or(1, |newest| newest + 1);
        self.retention = Retention::default();
        self.retention.unread.extend(numbers);
        Ok(())
    }
}
