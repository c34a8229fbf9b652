//! What a job's handles share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rowferry_cluster::{Monitor, Worker};
use rowferry_kernels::Executor;
use rowferry_pserver::{Client, PendingCall, proto};

use crate::{Error, Result};

pub(crate) struct JobState {
    /// The tables that the job has declared.
    pub tables: Mutex<Vec<Arc<proto::Table>>>,
    /// By table, which server was found to have lost rows.
    pub lost_rows: Mutex<BTreeMap<String, Error>>,
    /// Set if a load may come and restore `lost_rows`, as when a folder with checkpoints is open.
    pub expects_load: AtomicBool,
    /// Set from the start of a step until it is committed.
    pub is_in_step: AtomicBool,
    /// The round that the shards may still be applying. There is at most one.
    pub last_round: Mutex<Option<PendingCall<()>>>,
    /// The ranks' stop signal or 0, as the last step's gradients carried it, until it is asked for.
    pub carried_signal: Mutex<Option<i32>>,
    /// Set while rows are being replaced, and for good if the job ends meanwhile.
    pub is_loading: AtomicBool,
    /// Whether each rank keeps what it takes to save without the others: all of the dense optimizers'
    /// state, and rows that are never ahead of its own dense weights.
    pub can_be_rescued: bool,
    /// From the plan.
    pub shares_memory: bool,
    pub allows_lockstep: bool,
    pub is_alone_on_its_core: bool,
    /// Last, so that its threads outlive that round.
    pub worker: Worker,
}

impl JobState {
    pub(super) fn new(worker: Worker) -> Self {
        let plan = worker.plan.lock().clone();
        Self {
            is_loading: AtomicBool::new(false),
            can_be_rescued: plan.replicas() > 1 && worker.size > 1,
            shares_memory: plan.shares_memory(),
            allows_lockstep: plan.allows_lockstep(),
            is_alone_on_its_core: plan.is_alone_on_its_core(),
            worker,
            tables: Mutex::default(),
            lost_rows: Mutex::default(),
            expects_load: AtomicBool::new(false),
            is_in_step: AtomicBool::new(false),
            last_round: Mutex::default(),
            carried_signal: Mutex::default(),
        }
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        &self.worker.monitor
    }

    pub(crate) fn client(&self) -> &Client {
        &self.worker.client
    }

    pub(crate) fn executor(&self) -> &Executor {
        self.worker.threads.executor()
    }

    /// Runs `load`, in the middle of which the job's state is of no step.
    pub(crate) fn while_loading<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<T> {
        self.is_loading.store(true, Relaxed);
        let outcome = load();
        self.is_loading.store(outcome.is_err() && self.monitor().has_ended(), Relaxed);
        outcome
    }

    pub(crate) fn check_no_rows_are_lost(&self) -> Result<()> {
        let lost = self.lost_rows.lock().values().next().cloned();
        match lost {
            Some(error) => Err(self.monitor().fail(error)),
            None => Ok(()),
        }
    }

    /// Waits until the last round that this rank sent has been applied.
    pub(crate) fn wait_for_last_round(&self) -> Result<()> {
        let Some(round) = self.last_round.lock().take() else { return Ok(()) };
        self.monitor().wait_or_fail(&round)
    }
}
