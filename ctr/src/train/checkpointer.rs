//! When `rowferry train` saves, and what must be as it was for a run to resume.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rowferry::{Checkpoints, Dense, Job, Saved};
use rowferry_dataset::{DATA_OF_VERSION_1, Dataset, Order, Source};
use serde::{Deserialize, Serialize};

use super::course::Progress;
use super::options::{CheckpointOptions, Options};
use crate::error::{Error, Result};
use crate::network::Network;
use crate::settings::Settings;

/// All that decides the next step, besides the weights and the progress.
type RunConfig = BTreeMap<String, String>;

/// A checkpoint's extra bytes, as JSON, so a key's name and form are part of the format.
#[derive(Serialize, Deserialize)]
struct Extra {
    /// The first release had none. The name is `completion::PROGRESS`.
    #[serde(rename = "the progress")]
    progress: Option<Progress>,
    #[serde(flatten)]
    config: RunConfig,
}

const ORDER: &str = "--order";

fn name_of(order: Order) -> String {
    format!("{order:?}").to_lowercase()
}

fn read(saved: &Saved) -> Result<(RunConfig, Progress)> {
    let Ok(Extra { progress, mut config }) = serde_json::from_slice(&saved.extra) else {
        let why = "it was not saved by `rowferry train`".to_owned();
        return Err(Error::CannotResume { checkpoint: saved.path.clone(), why });
    };
    if let Some(progress) = progress {
        return Ok((config, progress));
    }
    let flags = Settings::of_first_release().flags();
    for (flag, value) in
        flags.into_iter().chain([(ORDER, name_of(Order::File)), ("--valid", "unset".to_owned())])
    {
        config.entry(flag.to_owned()).or_insert(value);
    }
    let mut progress = Progress { step: saved.step, ..Progress::default() };
    progress.search.steps = saved.step;
    progress.search.checked = saved.step.saturating_sub(1);
    Ok((config, progress))
}

/// As much of a run's progress as tells its checkpoints apart.
type Place = (u64, u64, bool);

fn place(progress: &Progress) -> Option<Place> {
    Some((progress.step, progress.search.checked, progress.is_finished))
}

pub(super) struct Checkpointer {
    checkpoints: Checkpoints,
    every: Option<u64>,
    config: RunConfig,
    /// What the checkpoint to resume has, and its path.
    resumed: Option<(RunConfig, Progress, PathBuf)>,
    /// That of the newest checkpoint.
    saved: Option<Place>,
}

impl Checkpointer {
    pub(super) fn open(job: &Job, options: &CheckpointOptions) -> Result<Self> {
        let builder = job.checkpoints(&options.out).resume(options.resume).keep(options.keep);
        let mut checkpoints = builder.stop_on_signal(true).open()?;
        let mut resumed = None;
        if let Some(saved) = checkpoints.peek()? {
            let (config, progress) = read(&saved)?;
            resumed = Some((config, progress, saved.path));
        }
        let every = options.every;
        Ok(Self { checkpoints, every, config: RunConfig::new(), resumed, saved: None })
    }

    /// Whether it resumes a run that the first release began.
    pub(super) fn is_of_first_release(&self) -> bool {
        self.resumed.as_ref().is_some_and(|(_, progress, _)| !progress.learns_held_out)
    }

    /// Has a run that is resumed read its rows as it did before, where no flag says otherwise.
    pub(super) fn restore(&self, source: &mut Source, order: &mut Option<Order>) {
        let Some((then, ..)) = &self.resumed else { return };
        if then.get(ORDER) == Some(&name_of(Order::File)) {
            order.get_or_insert(Order::File);
        }
        if let Source::Files(files) = source {
            files.columns.flags.resumes_version_1 = then.contains_key(DATA_OF_VERSION_1);
        }
    }

    /// Refuses to resume a run that had other data or flags.
    pub(super) fn check(
        &mut self,
        settings: &Settings,
        options: &Options,
        order: Order,
        data: &Dataset,
    ) -> Result<()> {
        let more = [("--wire", options.wire.to_string()), (ORDER, name_of(order))];
        // Defaults follow from the data, so a change of that is named first.
        let entries = data.identity().into_iter().chain(settings.flags()).chain(more);
        let entries: Vec<_> = entries.map(|(key, value)| (key.to_owned(), value)).collect();
        self.config = entries.iter().cloned().collect();
        let Some((then, _, path)) = &self.resumed else { return Ok(()) };
        // A run that its cap has refused may go on by spilling.
        let is_free = |key: &str, then: &str| {
            options.spill.is_some() && (key, then) == ("--when-full", "refuse")
        };
        for (key, now) in entries {
            if let Some(then) = then.get(&key).filter(|then| **then != now && !is_free(&key, then))
            {
                let mut why = format!("{key} was {then}, but is now {now}");
                if then.contains("training rows")
                    && then.rsplit(' ').next() == now.rsplit(' ').next()
                {
                    why += ", as after a change of --holdout or --test";
                }
                return Err(Error::CannotResume { checkpoint: path.clone(), why });
            }
        }
        Ok(())
    }

    /// Loads the newest good checkpoint, and returns its progress and its path.
    pub(super) fn resume(&mut self, network: &mut Network) -> Result<Option<(Progress, PathBuf)>> {
        network.attach(&mut self.checkpoints);
        let Some(saved) = self.checkpoints.load(&mut Vec::from_iter(&mut network.layers))? else {
            return Ok(None);
        };
        let (_, progress) = read(&saved)?;
        self.saved = place(&progress);
        Ok(Some((progress, saved.path)))
    }

    pub(super) fn folder(&self) -> &Path {
        self.checkpoints.path()
    }

    fn extra(&self, progress: &Progress) -> Result<Vec<u8>> {
        let extra = Extra { progress: Some(progress.clone()), config: self.config.clone() };
        serde_json::to_vec(&extra).map_err(Error::writing(self.folder()))
    }

    /// Does nothing if the newest checkpoint has this very progress.
    pub(super) fn save(
        &mut self,
        progress: &Progress,
        layers: &[Dense],
        is_last: bool,
    ) -> Result<()> {
        if std::mem::replace(&mut self.saved, place(progress)) == self.saved {
            return Ok(());
        }
        let extra = self.extra(progress)?;
        let save = if is_last { Checkpoints::save_last } else { Checkpoints::save };
        Ok(save(&mut self.checkpoints, progress.step, &Vec::from_iter(layers), &extra)?)
    }

    pub(super) fn save_best(&mut self, progress: &Progress, layers: &[Dense]) -> Result<()> {
        self.saved = place(progress);
        let extra = self.extra(progress)?;
        Ok(self.checkpoints.save_best(progress.step, &Vec::from_iter(layers), &extra)?)
    }

    /// Returns the step, if it is this rank that has saved it.
    pub(super) fn rescue(&mut self, progress: &Progress, layers: &[Dense]) -> Result<Option<u64>> {
        let extra = self.extra(progress)?;
        let has_saved = self.checkpoints.rescue(progress.step, &Vec::from_iter(layers), &extra)?;
        Ok(has_saved.then_some(progress.step))
    }

    pub(super) fn load_best(&mut self, layers: &mut [Dense]) -> Result<()> {
        if self.checkpoints.load_best(&mut Vec::from_iter(layers))?.is_none() {
            let why = "it names no best checkpoint".to_owned();
            return Err(Error::CannotResume { checkpoint: self.folder().to_owned(), why });
        }
        Ok(())
    }

    pub(super) fn stop_signal(&self) -> Result<Option<i32>> {
        Ok(self.checkpoints.stop_signal()?)
    }

    /// Saves if that is due, and fails with `Stopped` if a signal has asked for it.
    pub(super) fn after_step(&mut self, progress: &Progress, layers: &[Dense]) -> Result<()> {
        if let Some(signal) = self.stop_signal()? {
            self.save(progress, layers, true)?;
            return Err(Error::Stopped { step: Some(progress.step), signal });
        }
        if self.every.is_some_and(|every| progress.step.is_multiple_of(every)) {
            self.save(progress, layers, false)?;
        }
        Ok(())
    }
}
