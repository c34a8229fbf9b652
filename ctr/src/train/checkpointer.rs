//! When `rowferry train` saves, and what must be as it was for a run to resume.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rowferry::{Checkpoints, Dense, Job, Saved};
use rowferry_dataset::Dataset;

use super::options::{CheckpointOptions, Options};
use crate::error::{Error, Result};
use crate::folder::completion;
use crate::network::Network;

/// All that decides the next step, besides the weights and the step's number. It is a checkpoint's
/// extra bytes, as JSON, so a key's name and form are part of the format.
type RunConfig = BTreeMap<String, String>;

pub(super) struct Checkpointer {
    checkpoints: Checkpoints,
    every: Option<u64>,
    run_config: RunConfig,
    saved_step: Option<u64>,
    last_step: u64,
}

impl Checkpointer {
    pub(super) fn open(job: &Job, options: &CheckpointOptions) -> Result<Self> {
        let builder = job.checkpoints(&options.out).resume(options.resume).keep(options.keep);
        let checkpoints = builder.stop_on_signal(true).open()?;
        let run_config = RunConfig::new();
        Ok(Self { checkpoints, every: options.every, run_config, saved_step: None, last_step: 0 })
    }

    /// Refuses to resume a run that had other data or flags.
    pub(super) fn check(&mut self, options: &Options, data: &Dataset) -> Result<()> {
        let flags = options.settings.flags().into_iter();
        let entries = flags.chain([("--wire", options.wire.to_string())]).chain(data.identity());
        self.run_config = entries.map(|(key, value)| (key.to_owned(), value)).collect();
        let Some(saved) = self.checkpoints.peek()? else { return Ok(()) };
        let refuse = |why| Error::CannotResume { checkpoint: saved.path.clone(), why };
        let then: RunConfig = serde_json::from_slice(&saved.extra)
            .map_err(|_| refuse("it was not saved by `rowferry train`".to_owned()))?;
        for (key, then) in &then {
            if let Some(now) = self.run_config.get(key).filter(|now| *now != then) {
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
        let has_same_end =
            |saved: &&Saved| completion::last_step(saved).is_none_or(|it| it == last_step);
        self.saved_step = saved.as_ref().filter(has_same_end).map(|saved| saved.step);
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
        let mut extra = serde_json::json!(self.run_config);
        extra[completion::LAST_STEP] = self.last_step.to_string().into();
        let extra = extra.to_string();
        let layers = Vec::from_iter(layers);
        if is_last {
            self.checkpoints.save_last(step, &layers, extra.as_bytes())?;
        } else {
            self.checkpoints.save(step, &layers, extra.as_bytes())?;
        }
        Ok(())
    }

    /// Saves if that is due, and fails with `Stopped` if a signal has asked for it.
    pub(super) fn after_step(&mut self, step: u64, layers: &[Dense]) -> Result<()> {
        if let Some(signal) = self.checkpoints.stop_signal()? {
            self.save_as(step, layers, true)?;
            return Err(Error::Stopped { step, signal });
        }
        if self.every.is_some_and(|every| step.is_multiple_of(every)) {
            self.save(step, layers)?;
        }
        Ok(())
    }
}
