//! When `rowferry train` saves, and what must be as it was for a run to resume.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rowferry::{Checkpoints, Dense, Job, Saved};

use super::Options;
use crate::data::Dataset;
use crate::error::{Error, Result};
use crate::finished;
use crate::network::Network;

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
    last_step: u64,
}

impl Saver {
    pub(super) fn open(job: &Job, saving: &Saving) -> Result<Self> {
        let builder = job.checkpoints(&saving.out).resume(saving.resume).keep(saving.keep);
        let checkpoints = builder.stop_on_signal(true).open()?;
        Ok(Self {
            checkpoints,
            every: saving.every,
            recipe: Recipe::new(),
            saved_step: None,
            last_step: 0,
        })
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
        network: &mut Network,
        last_step: u64,
    ) -> Result<Option<(u64, PathBuf)>> {
        network.attach(&mut self.checkpoints);
        let saved = self.checkpoints.load(&mut network.layers.iter_mut().collect::<Vec<_>>())?;
        if let Some(saved) = saved.as_ref().filter(|saved| saved.step > last_step) {
            let why =
                format!("it is at step {}, and --epochs now ends at step {last_step}", saved.step);
            return Err(Error::CannotResume { checkpoint: saved.path.clone(), why });
        }
        // With other --epochs, the same step is saved again, to say where the run ends now.
        let ends_alike =
            |saved: &&Saved| finished::last_step(saved).is_none_or(|it| it == last_step);
        self.saved_step = saved.as_ref().filter(ends_alike).map(|saved| saved.step);
        self.last_step = last_step;
        Ok(saved.map(|saved| (saved.step, saved.path)))
    }

    pub(super) fn save(&mut self, step: u64, layers: &[Dense]) -> Result<()> {
        self.save_as(step, layers, step == self.last_step)
    }

    fn save_as(&mut self, step: u64, layers: &[Dense], is_last: bool) -> Result<()> {
        if self.saved_step.replace(step) == Some(step) {
            return Ok(());
        }
        let mut extra = serde_json::json!(self.recipe);
        extra[finished::LAST_STEP] = self.last_step.to_string().into();
        let save = if is_last { Checkpoints::save_last } else { Checkpoints::save };
        Ok(save(
            &mut self.checkpoints,
            step,
            &Vec::from_iter(layers),
            extra.to_string().as_bytes(),
        )?)
    }

    /// Saves if that is due, and fails with `Stopped` if a signal has asked for it.
    pub(super) fn after_step(&mut self, step: u64, layers: &[Dense]) -> Result<()> {
        let signal = self.checkpoints.stop_signal()?;
        if let Some(signal) = signal {
            self.save_as(step, layers, true)?;
            return Err(Error::Stopped { step, signal });
        }
        if self.every.is_some_and(|every| step.is_multiple_of(every)) {
            self.save(step, layers)?;
        }
        Ok(())
    }
}
