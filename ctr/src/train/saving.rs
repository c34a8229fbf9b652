//! When `rowferry train` saves, and what must be as it was for a run to resume.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rowferry::{Checkpoints, Dense, Job};

use super::Options;
use crate::data::Dataset;
use crate::error::{Error, Result};

/// Where and how often to save.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Saving {
    pub out: PathBuf,
    /// In steps. The last step is always saved.
    pub every: Option<u64>,
    pub resume: bool,
    pub keep: usize,
}

/// All that decides the next step, besides the weights and the step's number. It is a checkpoint's
/// extra bytes, as JSON, so a key's name and form are part of the format.
type Recipe = BTreeMap<String, String>;

fn recipe(options: &Options, data: &Dataset) -> Recipe {
    let flags = options.settings.flags().into_iter().chain([("--wire", options.wire.to_string())]);
    flags.chain(data.identity()).map(|(key, value)| (key.to_owned(), value)).collect()
}

pub(super) struct Saver {
    checkpoints: Checkpoints,
    every: Option<u64>,
    recipe: Recipe,
    saved_step: Option<u64>,
}

impl Saver {
    pub(super) fn open(job: &Job, saving: &Saving) -> Result<Self> {
        let builder = job.checkpoints(&saving.out).resume(saving.resume).keep(saving.keep);
        let checkpoints = builder.stop_on_signal(true).open()?;
        Ok(Self { checkpoints, every: saving.every, recipe: Recipe::new(), saved_step: None })
    }

    /// Refuses to resume a run that had other data or flags.
    pub(super) fn check(&mut self, options: &Options, data: &Dataset) -> Result<()> {
        self.recipe = recipe(options, data);
        let Some(saved) = self.checkpoints.peek()? else { return Ok(()) };
        let refuse = |why| Error::CannotResume { checkpoint: saved.path.clone(), why };
        let then: Recipe = serde_json::from_slice(&saved.extra)
            .map_err(|_| refuse("it was not saved by `rowferry train`".to_owned()))?;
        for (key, then) in &then {
            if let Some(now) = self.recipe.get(key).filter(|now| *now != then) {
                return Err(refuse(format!("{key} was {then}, but is now {now}")));
            }
        }
        Ok(())
    }

    /// Loads the newest good checkpoint, and returns its step and path.
    pub(super) fn resume(
        &mut self,
        layers: &mut [Dense],
        last_step: u64,
    ) -> Result<Option<(u64, PathBuf)>> {
        let saved = self.checkpoints.load(&mut layers.iter_mut().collect::<Vec<_>>())?;
        if let Some(saved) = saved.as_ref().filter(|saved| saved.step > last_step) {
            let why =
                format!("it is at step {}, and --epochs now ends at step {last_step}", saved.step);
            return Err(Error::CannotResume { checkpoint: saved.path.clone(), why });
        }
        self.saved_step = saved.as_ref().map(|saved| saved.step);
        Ok(saved.map(|saved| (saved.step, saved.path)))
    }

    pub(super) fn save(&mut self, step: u64, layers: &[Dense]) -> Result<()> {
        if self.saved_step.replace(step) != Some(step) {
            let recipe = serde_json::json!(self.recipe).to_string();
            self.checkpoints.save(step, &layers.iter().collect::<Vec<_>>(), recipe.as_bytes())?;
        }
        Ok(())
    }

    /// Saves if that is due, and fails with `Stopped` if a signal has asked for it.
    pub(super) fn after_step(&mut self, step: u64, layers: &[Dense]) -> Result<()> {
        let signal = self.checkpoints.stop_signal()?;
        if signal.is_some() || self.every.is_some_and(|every| step.is_multiple_of(every)) {
            self.save(step, layers)?;
        }
        signal.map_or(Ok(()), |signal| Err(Error::Stopped { step, signal }))
    }
}
