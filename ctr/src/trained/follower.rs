//! Takes up each newer model in a folder, while others score with the one that it has.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::RwLock;
use rowferry::{Checkpoint, Increments, SpillCap};
use rowferry_dataset::MODEL_CONFIG_FILE;

use super::model::{Head, TrainedModel};
use crate::error::{Error, Result};
use crate::folder::completion::defers_to_best;
use crate::folder::config::ModelConfig;
use crate::folder::{ModelFolder, no_checkpoint};
use crate::network::TABLE;

/// What seems damaged may still be being copied, so it is tried again, at ever longer intervals.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub enum Notice {
    TookUp {
        path: PathBuf,
        step: u64,
        is_increment: bool,
    },
    /// Each cause comes once.
    PassedOver(String),
}

pub struct Follower {
    path: PathBuf,
    cap: Option<SpillCap>,
    /// Where `path` led at the last look, and when the config there was written.
    place: Option<(PathBuf, SystemTime)>,
    /// The id of the checkpoint whose model is being served.
    settled: Option<u64>,
    failures: HashMap<u64, Failure>,
    /// Why the folder itself cannot be read.
    trouble: Option<String>,
}

struct Failure {
    why: String,
    pause: Duration,
    until: Instant,
}

enum Update {
    Whole(Box<TrainedModel>),
    Increments(Box<Head>, Increments),
}

impl Follower {
    /// With the newest good model, whether or not its run has finished.
    pub fn start(
        folder: &ModelFolder,
        notify: &mut dyn FnMut(Notice),
    ) -> Result<(Follower, TrainedModel)> {
        let path = &folder.path;
        ModelConfig::read(path)?;
        let mut follower = Follower {
            path: path.to_owned(),
            cap: folder.cap.clone(),
            place: None,
            settled: None,
            failures: HashMap::new(),
            trouble: None,
        };
        match follower.look(None, notify)? {
            Some(Update::Whole(model)) => Ok((follower, *model)),
            _ if follower.failures.is_empty() => Err(no_checkpoint(path)),
            _ => Err(Error::NoModel {
                folder: path.to_owned(),
                why: "no checkpoint is whole".to_owned(),
            }),
        }
    }

    /// Looks once. It fails only if memory or the disk runs out in the middle of a change, and `model` is then
    /// of no use, so `give_up` is called before anyone can read it.
    pub fn poll(
        &mut self,
        model: &RwLock<TrainedModel>,
        notify: &mut dyn FnMut(Notice),
        give_up: fn(Error),
    ) {
        let served = model.read().head.checkpoint.clone();
        let update = match self.look(Some(&served), notify) {
            Ok(update) => update,
            Err(error) => {
                if self.trouble.replace(error.to_string()) != self.trouble {
                    notify(Notice::PassedOver(error.to_string()));
                }
                return;
            }
        };
        self.trouble = None;
        let is_increment = matches!(update, Some(Update::Increments(..)));
        match update {
            None => return,
            Some(Update::Whole(mut new)) => std::mem::swap(&mut *model.write(), &mut new),
            Some(Update::Increments(head, increments)) => {
                let mut model = model.write();
                model.advance(*head, &increments).unwrap_or_else(give_up);
            }
        }
        let now = model.read().head.checkpoint.clone();
        if now.id() != served.id() {
            notify(Notice::TookUp { path: now.path(), step: now.step(), is_increment });
        }
    }

    fn look(
        &mut self,
        served: Option<&Checkpoint>,
        notify: &mut dyn FnMut(Notice),
    ) -> Result<Option<Update>> {
        let place = self.path.canonicalize().and_then(|folder| {
            let written = folder.join(MODEL_CONFIG_FILE).metadata()?.modified()?;
            Ok((folder, written))
        });
        let unreadable = |why| Error::NoModel {
            folder: self.path.clone(),
            why: format!("its {MODEL_CONFIG_FILE} cannot be read ({why})"),
        };
        let place = place.map_err(unreadable)?;
        let folder = place.0.clone();
        if self.place.replace(place) != self.place {
            self.settled = None;
            self.failures.clear();
        }
        let numbers = Checkpoint::numbers(&folder)?;
        self.failures.retain(|number, _| numbers.contains(number));
        // Only a folder that was replaced, as by its backup, has nothing as new as what is served.
        let served = served.filter(|it| numbers.iter().any(|&number| number >= it.number()));
        for number in numbers {
            if self.failures.get(&number).is_some_and(|failure| Instant::now() < failure.until) {
                continue;
            }
            match self.examine(&folder, number, served) {
                Ok(update) => {
                    self.failures.remove(&number);
                    return Ok(update);
                }
                // The job has pruned it meanwhile, so there is a newer one.
                Err(_) if served.is_some() && !Checkpoint::numbers(&folder)?.contains(&number) => {
                    break;
                }
                Err(error) => self.note_failure(number, error.to_string(), notify),
            }
        }
        Ok(None)
    }

    fn note_failure(&mut self, number: u64, why: String, notify: &mut dyn FnMut(Notice)) {
        if self.failures.values().all(|failure| failure.why != why) {
            notify(Notice::PassedOver(why.clone()));
        }
        let last = self.failures.get(&number);
        let pause = last.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.pause));
        self.failures.insert(number, Failure { why, pause, until: Instant::now() + pause });
    }

    /// Reads what it takes to serve the model that this checkpoint stands for, if that is newer.
    fn examine(
        &mut self,
        folder: &Path,
        number: u64,
        served: Option<&Checkpoint>,
    ) -> Result<Option<Update>> {
        let newest = Checkpoint::open(folder, number)?;
        let id = newest.id();
        if self.settled == Some(id) {
            return Ok(None);
        }
        let best = if defers_to_best(&newest.extra()?) { newest.best()? } else { None };
        let wanted = best.unwrap_or(newest);
        // A run that resumes goes back to its best, which the finished model has improved on.
        let is_older = served.is_some_and(|served| {
            (served.run(), served.path().parent()) == (wanted.run(), Some(folder))
                && wanted.number() < served.number()
        });
        let update =
            if is_older { None } else { Some(read(folder, wanted, served, self.cap.clone())?) };
        self.settled = Some(id);
        Ok(update)
    }
}

fn read(
    folder: &Path,
    wanted: Checkpoint,
    served: Option<&Checkpoint>,
    cap: Option<SpillCap>,
) -> Result<Update> {
    let config = ModelConfig::read(folder)?;
    let increments = match served {
        Some(served) => wanted.table(TABLE)?.within(cap.clone()).increments_since(served.id())?,
        None => None,
    };
    Ok(match increments {
        Some(increments) => Update::Increments(Box::new(Head::read(wanted, config)?), increments),
        None => Update::Whole(Box::new(TrainedModel::of(wanted, config, cap)?)),
    })
}
