//! The options with which a folder of checkpoints is opened.

use std::path::PathBuf;

use super::folder::Folder;
use super::retention::Retention;
use super::{Checkpoints, save};
use crate::stop::Watch;
use crate::{Error, Job, Result};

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

impl<'job> CheckpointsBuilder<'job> {
    pub(crate) fn new(job: &'job Job, path: PathBuf) -> Self {
        let (resumes, is_read_only, stops_on_signal) = Default::default();
        Self { job, path, resumes, is_read_only, stops_on_signal, keep: 3, max_increments: 8 }
    }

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

    /// Creates the folder if need be, takes it for this job, and rehearses a save. This is a
    /// collective call. Every process with a shard must see the folder at rank 0's path.
    pub fn open(self) -> Result<Checkpoints> {
        let Self { job, path, resumes, is_read_only, keep, max_increments, .. } = self;
        if keep == 0 {
            return Err(Error::invalid("`keep` is 0, which would remove each checkpoint at once"));
        }
        let (group, mut lock, mut numbers) = (job.named("checkpoints"), None, Vec::new());
        let own_run = job.core.identity.run;
        let (path, has_checkpoints, run) = group.by_first_rank(|| {
            let folder = Folder::at(&path)?;
            let check_run = || if resumes { Ok(()) } else { folder.check_is_of_run(own_run) };
            if !is_read_only {
                lock = Some(folder.take()?);
                // Another run's folder is left as it is, and what is recovered may be another run's.
                check_run().and_then(|()| folder.recover()).and_then(|()| check_run())?;
                save::rehearse(&job.core, &folder)?;
            }
            numbers = folder.numbers()?;
            let run = if resumes { folder.run()?.unwrap_or(own_run) } else { own_run };
            Ok((folder.path().to_owned(), !numbers.is_empty(), run))
        })?;
        let (next_number, mut retention) =
            (numbers.first().map_or(1, |it| it + 1), Retention::default());
        retention.add(numbers);
        if has_checkpoints {
            job.core.expects_load.store(true, std::sync::atomic::Ordering::Relaxed);
        }
        let watch = self.stops_on_signal.then(Watch::start);
        if watch.is_some() {
            job.core.member.say_stops_on_signal();
            group.barrier()?;
        }
        Ok(Checkpoints {
            core: job.core.clone(),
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
            next_number,
            unpublished: Vec::new(),
            run,
        })
    }
}
