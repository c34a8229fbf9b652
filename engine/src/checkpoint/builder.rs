//! The options with which a folder of checkpoints is opened.

use std::path::{Path, PathBuf};

use super::folder::Folder;
use super::handle::Checkpoints;
use super::retention::Retention;
use super::save;
use crate::job::Job;
use crate::{Error, Result};

/// The options of a folder of checkpoints, from [`Job::checkpoints`].
#[derive(Debug)]
#[must_use = "the folder is used only after `open`"]
pub struct CheckpointsBuilder<'job> {
    job: &'job Job,
    path: PathBuf,
    resumes: bool,
    is_read_only: bool,
    stops_on_signal: bool,
    keep: usize,
    max_increments: usize,
}

impl Job {
    /// Opens a folder to save the job's state in, or to load it from.
    pub fn checkpoints(&self, folder: impl AsRef<Path>) -> CheckpointsBuilder<'_> {
        CheckpointsBuilder {
            job: self,
            path: folder.as_ref().to_owned(),
            resumes: false,
            is_read_only: false,
            stops_on_signal: false,
            keep: 3,
            max_increments: 8,
        }
    }
}

impl<'job> CheckpointsBuilder<'job> {
    /// Accepts a folder with the checkpoints of an earlier run. Without this, that is an error,
    /// except in a job that `--max-restarts` has started again.
    pub fn resume(self, resumes: bool) -> Self {
        Self { resumes, ..self }
    }

    /// Only loads. Nothing in the folder changes, so another job may be using it.
    pub fn read_only(self, is_read_only: bool) -> Self {
        Self { is_read_only, ..self }
    }

    /// Has this process's first SIGINT or SIGTERM show in [`Checkpoints::stop_signal`] instead of
    /// ending it. A second one ends it.
    pub fn stop_on_signal(self, stops_on_signal: bool) -> Self {
        Self { stops_on_signal, ..self }
    }

    /// How many of the newest checkpoints stay, beside those that they need: 3 unless set.
    pub fn keep(self, keep: usize) -> Self {
        Self { keep, ..self }
    }

    /// How many incremental checkpoints may follow a full one: 8 unless set.
    pub fn max_increments(self, max_increments: usize) -> Self {
        Self { max_increments, ..self }
    }

    /// Creates the folder if need be, takes it for this job, and tries a save with no rows. This is a
    /// collective call. Every process with a shard must see the folder at rank 0's path.
    pub fn open(self) -> Result<Checkpoints> {
        let Self { job, path, resumes, is_read_only, keep, max_increments, .. } = self;
        if keep == 0 {
            return Err(Error::invalid("`keep` is 0, which would remove each checkpoint at once"));
        }
        let group = job.named("checkpoints");
        let mut lock = None;
        let mut numbers = Vec::new();
        let own_run = job.state.worker.run;
        let (path, has_checkpoints, run) = group.by_first_rank(|| {
            let folder = Folder::at(&path)?;
            let check_run = || if resumes { Ok(()) } else { folder.check_is_of_run(own_run) };
            if !is_read_only {
                lock = Some(folder.take()?);
                // Another run's folder is left as it is, and what is recovered may be another run's.
                check_run().and_then(|()| folder.recover()).and_then(|()| check_run())?;
                save::try_saving(&job.state, &folder)?;
            }
            numbers = folder.numbers()?;
            let run = if resumes { folder.run()?.unwrap_or(own_run) } else { own_run };
            Ok((folder.path().to_owned(), !numbers.is_empty(), run))
        })?;
        let next_number = numbers.first().map_or(1, |newest| newest + 1);
        let mut retention = Retention::default();
        retention.unread.extend(numbers);
        if has_checkpoints {
            job.state.expects_load.store(true, std::sync::atomic::Ordering::Relaxed);
        }
        let watch = self.stops_on_signal.then(|| job.state.monitor().watch_signals());
        if watch.is_some() {
            group.barrier()?;
        }
        Ok(Checkpoints {
            state: job.state.clone(),
            group,
            folder: Folder::at(&path)?,
            keep,
            selected: None,
            max_increments,
            is_read_only,
            watch,
            lock,
            chain: Vec::new(),
            retention,
            best: None,
            next_number,
            unpublished: Vec::new(),
            run,
            successor: None,
        })
    }
}
