//! When `rowferry train` saves, and what must be as it was for a run to resume.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rowferry::{Checkpoints, Dense, Job, Saved};
use rowferry_dataset::{DATA_OF_VERSION_1, Dataset, Order, Source};

use super::options::{CheckpointOptions, Options};
use crate::error::{Error, Result};
use crate::folder::completion;
use crate::network::Network;

/// All that decides the next step, besides the weights and the step's number. It is a checkpoint's
/// extra bytes, as JSON, so a key's name and form are part of the format.
type RunConfig = BTreeMap<String, String>;

const ORDER: &str = "--order";

fn name_of(order: Order) -> String {
    format!("{order:?}").to_lowercase()
}

pub(super) struct Checkpointer {
    checkpoints: Checkpoints,
    every: Option<u64>,
    run_config: RunConfig,
    /// That of the checkpoint to resume, and its path.
    resumed: Option<(RunConfig, PathBuf)>,
    saved_step: Option<u64>,
    last_step: u64,
}

impl Checkpointer {
    pub(super) fn open(job: &Job, options: &CheckpointOptions) -> Result<Self> {
        let builder = job.checkpoints(&options.out).resume(options.resume).keep(options.keep);
        let mut checkpoints = builder.stop_on_signal(true).open()?;
        let mut resumed = None;
        if let Some(Saved { extra, path, .. }) = checkpoints.peek()? {
            let Ok(mut then) = serde_json::from_slice::<RunConfig>(&extra) else {
                let why = "it was not saved by `rowferry train`".to_owned();
                return Err(Error::CannotResume { checkpoint: path, why });
            };
            // The first release had only this one.
            then.entry(ORDER.to_owned()).or_insert(name_of(Order::File));
            resumed = Some((then, path));
        }
        let run_config = RunConfig::new();
        Ok(Self {
            checkpoints,
            every: options.every,
            run_config,
            resumed,
            saved_step: None,
            last_step: 0,
        })
    }

    /// Has a run that is resumed read its rows as it did before, where no flag says otherwise.
    pub(super) fn restore(&self, source: &mut Source, order: &mut Option<Order>) {
        let Some((then, _)) = &self.resumed else { return };
        if then[ORDER] == name_of(Order::File) {
            order.get_or_insert(Order::File);
        }
        if let Source::Files { columns, .. } = source {
            columns.flags.resumes_version_1 = then.contains_key(DATA_OF_VERSION_1);
        }
    }

    /// Refuses to resume a run that had other data or flags.
    pub(super) fn check(&mut self, options: &Options, order: Order, data: &Dataset) -> Result<()> {
        let more = [("--wire", options.wire.to_string()), (ORDER, name_of(order))];
        let entries = options.settings.flags().into_iter().chain(more).chain(data.identity());
        self.run_config = entries.map(|(key, value)| (key.to_owned(), value)).collect();
        let Some((then, path)) = &self.resumed else { return Ok(()) };
        let refuse = |why| Error::CannotResume { checkpoint: path.clone(), why };
        for (key, then) in then {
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

    pub(super) fn stop_signal(&self) -> Result<Option<i32>> {
        Ok(self.checkpoints.stop_signal()?)
    }

    /// Saves if that is due, and fails with `Stopped` if a signal has asked for it.
    pub(super) fn after_step(&mut self, step: u64, layers: &[Dense]) -> Result<()> {
        if let Some(signal) = self.stop_signal()? {
            self.save_as(step, layers, true)?;
            return Err(Error::Stopped { step: Some(step), signal });
        }
        if self.every.is_some_and(|every| step.is_multiple_of(every)) {
            self.save(step, layers)?;
        }
        Ok(())
    }
}
