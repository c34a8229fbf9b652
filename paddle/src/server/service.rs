//! What a server does for each of Paddle's calls.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rowferry_serialization::Envelope;
use rowferry_serialization::sendrecv::{VarType, VariableMessage};
use tokio::sync::{Notify, watch};
use tonic::Status;

use super::phases::{Caller, Phase, Phases};
use super::table_path::confine;
use crate::config::{Config, Mode};
use crate::names;
use crate::parameter::{Gradient, Parameter, Part};

/// Paddle's trainers give up after three minutes, unless they were told otherwise.
const LONGEST_HOLD: Duration = Duration::from_secs(1800);
const WARNING_PERIOD: Duration = Duration::from_secs(60);

struct Round {
    phases: Phases,
    /// By parameter, and then by trainer, which is the order of the sum.
    gradients: BTreeMap<usize, BTreeMap<usize, Gradient>>,
}

pub(super) struct Service {
    mode: Mode,
    trainers: usize,
    parameters: Vec<Parameter>,
    names: HashMap<String, (usize, Part)>,
    distributed: Option<usize>,
    checkpoint_root: PathBuf,
    round: Mutex<Round>,
    phase_ended: Notify,
    is_closed: watch::Sender<bool>,
}

fn refuse(name: &str) -> impl Fn(String) -> Status + Copy {
    move |why| Status::invalid_argument(format!("{name:.256}: {why}"))
}

impl Service {
    pub(super) fn new(config: &Config, checkpoint_root: PathBuf) -> Result<Self, String> {
        if let Some(folder) = config.initial_values.as_ref().filter(|folder| !folder.is_dir()) {
            return Err(format!("its `initial_values`, {}, is no folder", folder.display()));
        }
        let mut parameters = Vec::new();
        let mut names = HashMap::new();
        for (number, declared) in config.variables.iter().enumerate() {
            let parameter = Parameter::new(declared, config)
                .map_err(|why| format!("variable {:?}: {why}", declared.name))?;
            for (name, part) in parameter.parts(&declared.name) {
                names.insert(name, (number, part));
            }
            parameters.push(parameter);
        }
        let round = Round { phases: Phases::new(config.trainers), gradients: BTreeMap::new() };
        Ok(Self {
            mode: config.mode,
            trainers: config.trainers,
            parameters,
            names,
            distributed: config.variables.iter().position(|variable| variable.is_distributed),
            checkpoint_root,
            round: Mutex::new(round),
            phase_ended: Notify::new(),
            is_closed: watch::Sender::new(false),
        })
    }

    pub(super) fn close(&self) {
        self.is_closed.send_replace(true);
        self.phase_ended.notify_waiters();
    }

    pub(super) async fn closed(&self) {
        drop(self.is_closed.subscribe().wait_for(|&is_closed| is_closed).await);
    }

    fn find(&self, name: &str) -> Result<(usize, Part), Status> {
        self.names.get(name).copied().ok_or_else(|| {
            Status::not_found(format!(
                "this server has no variable {name:.256}; check its config, and the order of the endpoints"
            ))
        })
    }

    fn find_weights(&self, name: &str) -> Result<usize, Status> {
        match self.find(name)? {
            (number, Part::Columns(0)) => Ok(number),
            _ => Err(refuse(name)("it is an optimizer's state, and no parameter".to_owned())),
        }
    }

    fn distributed_table(&self) -> Result<usize, Status> {
        let absent = "this server has no distributed table; mark it as `default_prefetch_table` in the config";
        self.distributed.ok_or_else(|| Status::not_found(absent))
    }

    /// Holds a call until it is `phase`, with no lock or thread, and then runs `work`.
    async fn during<T>(
        &self,
        phase: Phase,
        work: impl FnOnce(&mut Round) -> T,
    ) -> Result<T, Status> {
        let start = Instant::now();
        loop {
            let ended = self.phase_ended.notified();
            {
                let mut round = self.round.lock();
                if round.phases.phase == phase {
                    return Ok(work(&mut round));
                }
            }
            if *self.is_closed.borrow() {
                return Err(Status::aborted("the server is stopping"));
            }
            if tokio::time::timeout(WARNING_PERIOD, ended).await.is_err() {
                let wait = self.round.lock().phases.describe_wait();
                let why = format!("after {:.0?}, {wait}", start.elapsed());
                tracing::warn!("{why}");
                if start.elapsed() >= LONGEST_HOLD {
                    return Err(Status::deadline_exceeded(why));
                }
            }
        }
    }

    /// Makes a move in the phases, and applies the gradients if it ends a round.
    fn advance(
        &self,
        round: &mut Round,
        step: impl FnOnce(&mut Phases) -> Option<usize>,
    ) -> Result<(), Status> {
        let before = round.phases.phase;
        let mut outcome = Ok(());
        if let Some(trainers) = step(&mut round.phases) {
            let gradients = std::mem::take(&mut round.gradients);
            for (number, terms) in gradients.into_iter().filter(|_| trainers > 0) {
                let terms: Vec<_> = terms.into_values().collect();
                outcome = outcome.and(self.parameters[number].update(&terms, trainers));
            }
        }
        if round.phases.phase != before {
            self.phase_ended.notify_waiters();
        }
        outcome.map_err(Status::resource_exhausted)
    }

    async fn pass(&self, phase: Phase, caller: Caller) -> Result<(), Status> {
        self.during(phase, |round| self.advance(round, |phases| phases.pass(caller))).await?
    }

    pub(super) async fn send(
        &self,
        message: VariableMessage,
        caller: Caller,
    ) -> Result<(), Status> {
        let name = message.varname.clone();
        let is_sync = self.mode == Mode::Sync;
        match &*name {
            names::TERMINATE => self.close(),
            names::BATCH_BARRIER | names::COMPLETE if !is_sync => {}
            names::BATCH_BARRIER => self.pass(Phase::Send, caller).await?,
            names::COMPLETE => {
                let trainer = self.trainer_of(&message)?;
                tracing::info!("trainer {trainer} has left");
                let mut round = self.round.lock();
                // Paddle's client repeats a call whose answer was lost.
                if round.phases.has_left(trainer) {
                    return Ok(());
                }
                if !round.phases.has_passed(caller) {
                    // It may have sent only some of its step's gradients.
                    round.gradients.retain(|_, terms| {
                        terms.remove(&trainer);
                        !terms.is_empty()
                    });
                }
                self.advance(&mut round, |phases| phases.leave(trainer, caller))?;
            }
            _ => {
                let (target, trainer) =
                    names::target_of(&name, self.mode, self.trainers).map_err(refuse(&name))?;
                let number = self.find_weights(&target)?;
                let parameter = &self.parameters[number];
                let gradient = parameter.check_gradient(message).map_err(refuse(&name))?;
                if !is_sync {
                    return parameter.update(&[gradient], 1).map_err(Status::resource_exhausted);
                }
                let keep = |round: &mut Round| {
                    round.gradients.entry(number).or_default().insert(trainer, gradient)
                };
                self.during(Phase::Send, keep).await?;
            }
        }
        Ok(())
    }

    fn trainer_of(&self, message: &VariableMessage) -> Result<usize, Status> {
        let id = message.trainer_id;
        usize::try_from(id).ok().filter(|&id| id < self.trainers).ok_or_else(|| {
            let why =
                format!("it is from trainer {id}, but the config has {} trainers", self.trainers);
            refuse(&message.varname)(why)
        })
    }

    pub(super) async fn get(
        &self,
        message: &VariableMessage,
        caller: Caller,
    ) -> Result<VariableMessage, Status> {
        let name = &*message.varname;
        let is_sync = self.mode == Mode::Sync;
        if name == names::FETCH_BARRIER {
            if is_sync {
                self.pass(Phase::Get, caller).await?;
            }
            return Ok(VariableMessage::default());
        }
        let (number, part) = self.find(name)?;
        let trainer = self.trainer_of(message)?;
        if is_sync {
            self.during(Phase::Get, |_| ()).await?;
        }
        let parameter = &self.parameters[number];
        if !message.table_name.is_empty()
            && let Some(ids) = parameter.take_changes(trainer)
        {
            return answer(message, parameter.selected_rows(ids));
        }
        answer(message, parameter.whole(part))
    }

    pub(super) fn get_now(&self, message: &VariableMessage) -> Result<VariableMessage, Status> {
        let (number, part) = self.find(message.varname.trim_end_matches(names::WITHOUT_BARRIER))?;
        answer(message, self.parameters[number].whole(part))
    }

    pub(super) fn prefetch(&self, message: &VariableMessage) -> Result<VariableMessage, Status> {
        let table = match &*message.table_name {
            "" => self.distributed_table()?,
            name => self.find_weights(name)?,
        };
        let table = &self.parameters[table];
        let rows = if message.r#type() == VarType::SelectedRows {
            // The form of 2018, whose values mean nothing.
            if message.rows.len().is_multiple_of(8) {
                table.selected_rows(bytemuck::pod_collect_to_vec(&message.rows))
            } else {
                Err("its ids must have 8 bytes each".to_owned())
            }
        } else {
            let ids = Envelope::from_inline(message.clone()).and_then(|ids| ids.values::<i64>());
            ids.map_err(|why| why.to_string())
                .and_then(|ids| table.rows(bytemuck::cast_slice(&ids)))
        };
        answer(message, rows)
    }

    pub(super) fn checkpoint(&self, message: &VariableMessage) -> Result<(), Status> {
        let table = &self.parameters[self.distributed_table()?];
        let given = &*message.out_varname;
        let path = confine(&self.checkpoint_root, Path::new(given)).map_err(refuse(given))?;
        table.save(&path).map_err(|why| {
            Status::permission_denied(format!("cannot write {given:.256}: {why}"))
        })?;
        tracing::info!("saved {path:?}");
        Ok(())
    }
}

/// Paddle stores a reply under the name that it carries.
fn answer(
    request: &VariableMessage,
    found: Result<VariableMessage, String>,
) -> Result<VariableMessage, Status> {
    let or =
        |first: &'_ String| if first.is_empty() { request.varname.clone() } else { first.clone() };
    let found = found.map_err(refuse(&or(&request.table_name)))?;
    Ok(VariableMessage { varname: or(&request.out_varname), ..found })
}
