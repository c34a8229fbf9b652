//! One replica's part in one job: its epoch, and its way to the other replica.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use tokio::sync::{Mutex, RwLock, watch};
use tonic::{Code, Status};

use super::calls::Replicated;
use super::route::{Duty, Fault, Role, Route, is_loss};
use crate::catalog::Entry;
use crate::client::{Dialling, Remote, reason};
use crate::proto::{HeartbeatRequest, JoinRequest};
use crate::round::Job;
use crate::shard::Shard;
use crate::transport::{CallQuota, unary};

type Result<T> = std::result::Result<T, Status>;

const BUSY_PAUSE: Duration = Duration::from_millis(20);
const MOST_BUSY_TRIES: usize = 1500;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct State {
    pub epoch: u64,
    /// The end of a copy is under way, so calls must come again.
    pub is_paused: bool,
    /// The attempt of the last copy to this replica in this epoch, and whether it has ended.
    pub copy: Option<(u64, bool)>,
}

pub(crate) struct Pair {
    pub(super) replica: usize,
    partner: Remote,
    pub(super) join: JoinRequest,
    pub(super) state: watch::Sender<State>,
    /// Shared by the calls of rounds.
    pub(super) rounds: RwLock<()>,
    /// Held by each other change, so that both replicas have them in one order.
    pub(super) edits: Arc<Mutex<()>>,
    /// Held by a copy from this replica. It counts them.
    pub(super) copies: Arc<Mutex<u64>>,
}

pub(super) fn moved() -> Status {
    Fault::Moved.because("the shard has moved on to another epoch")
}

impl Pair {
    pub(super) fn new(replica: usize, join: &JoinRequest, state: State) -> Result<Self> {
        let lacking = || Status::invalid_argument("a job with replicas must give both addresses");
        let replicas = join.replicas.as_ref().ok_or_else(lacking)?;
        let dialling = Dialling::with_patience(
            &replicas.token,
            replicas.authority.as_deref(),
            Duration::from_millis(replicas.patience_ms.clamp(10, 3_600_000)),
        );
        Ok(Self {
            replica,
            partner: Remote::new(
                replicas.addresses.get(1 - replica).ok_or_else(lacking)?,
                &dialling,
            )?,
            join: join.clone(),
            state: watch::Sender::new(state),
            rounds: RwLock::default(),
            edits: Arc::default(),
            copies: Arc::default(),
        })
    }

    /// Calls the other replica, in `duty`'s job and epoch if there is one.
    pub(super) async fn call<C: Replicated>(
        &self,
        duty: Option<Duty>,
        request: &C,
    ) -> Result<C::Reply> {
        let duty = duty.map(|duty| Duty { role: Role::Backup, ..duty });
        let route = Some(Route { replica: 1 - self.replica, duty });
        for _ in 0..MOST_BUSY_TRIES {
            match self.partner.call(route, request).await {
                Err(status) if status.metadata().contains_key(unary::RETRY_AFTER) => {
                    tokio::time::sleep(BUSY_PAUSE).await;
                }
                outcome => return outcome,
            }
        }
        self.partner.call(route, request).await
    }

    pub(super) async fn until(&self, is_due: impl FnMut(&State) -> bool) {
        // The sender lives in `self`, so this wait cannot fail.
        let _ = self.state.subscribe().wait_for(is_due).await;
    }
}

/// What the caller of a primary is told when its backup did not do a call.
pub(super) fn fault_of_backup(status: Status) -> Status {
    match Fault::of(&status) {
        Some(fault @ (Fault::Moved | Fault::LacksParts)) => fault.because(status.message()),
        _ if is_loss(&status) => Fault::BackupSilent.because(reason(&status)),
        _ => Fault::BackupBehind.because(status.message()),
    }
}

/// A replica that has been called by a job with replicas.
#[derive(Clone)]
pub(crate) struct Called {
    pub(super) shard: Arc<Shard>,
    pub(super) job: Arc<Job>,
    pub(super) pair: Arc<Pair>,
    pub(super) duty: Duty,
}

impl Called {
    pub(super) fn find(shard: &Arc<Shard>, duty: Duty) -> Result<Self> {
        let gone = || Fault::Gone.because("it no longer knows the job, as after a restart");
        let known = shard.jobs.get(duty.caller.job);
        known
            .filter(|job| job.lease.caller.incarnation >= duty.caller.incarnation)
            .ok_or_else(gone)?;
        let job = shard.jobs.find(Some(duty.caller))?;
        let pair = job.pair.clone().ok_or_else(gone)?;
        Ok(Self { shard: shard.clone(), job, pair, duty })
    }

    /// The tables that the job has declared.
    pub(super) fn tables(&self) -> Vec<Arc<Entry>> {
        let mut entries = self.shard.catalog.entries();
        entries.retain(|entry| entry.is_open_for(self.duty.caller));
        entries
    }

    /// Takes up a later epoch, and refuses an earlier one.
    pub(super) fn admit(&self) -> Result<()> {
        let Duty { epoch, role, .. } = self.duty;
        let mut outcome = Ok(());
        self.pair.state.send_if_modified(|state| {
            if epoch < state.epoch || (epoch == state.epoch && state.is_paused) {
                outcome = Err(moved());
            } else if let Some((_, false)) = state.copy {
                outcome = Err(Fault::Gone.because("its copy is not complete"));
            } else if epoch > state.epoch {
                *state = State { epoch, is_paused: false, copy: None };
                if role == Role::Alone {
                    self.tables().iter().for_each(|entry| entry.go_alone());
                }
                return true;
            }
            false
        });
        outcome
    }

    async fn on_backup<C: Replicated>(&self, request: &C) -> Result<Option<C::Reply>> {
        if self.duty.role != Role::Primary {
            return Ok(None);
        }
        self.pair.call(Some(self.duty), request).await.map(Some)
    }

    /// The backup confirms the epoch, so a primary that has been replaced answers nobody.
    pub(super) async fn read<C: Replicated>(
        &self,
        request: C,
        quota: Option<&CallQuota>,
    ) -> Result<C::Reply> {
        self.admit()?;
        let heartbeat = HeartbeatRequest { caller: Some(self.duty.caller) };
        let (own, confirmed) =
            join(request.answer(&self.shard, quota), self.on_backup(&heartbeat)).await;
        confirmed.map_err(fault_of_backup).and(own)
    }

    /// A worker's part in a round. The backup gets `forwarded`, which asks for no rows.
    pub(super) async fn round<C: Replicated>(
        &self,
        request: C,
        forwarded: C,
        quota: Option<&CallQuota>,
    ) -> Result<(C::Reply, Option<C::Reply>)> {
        let _shared = self.pair.rounds.read().await;
        self.admit()?;
        let backup = async {
            match self.on_backup(&forwarded).await {
                Err(status)
                    if is_loss(&status)
                        || status.code() == Code::Unavailable
                        || Fault::of(&status).is_some() =>
                {
                    Err(fault_of_backup(status))
                }
                // If the round itself is at fault, the primary's own refusal says so.
                outcome => Ok(outcome),
            }
        };
        let both = async {
            let (backup, own) =
                tokio::try_join!(biased; backup, request.answer(&self.shard, quota))?;
            Ok((own, backup.map_err(fault_of_backup)?))
        };
        tokio::select! {
            biased;
            () = self.pair.until(|state| state.is_paused) => Err(moved()),
            outcome = both => outcome,
        }
    }

    /// Runs `work` in its turn among the job's edits, and to its end even if the caller goes away.
    pub(super) async fn in_turn<T: Send + 'static, F>(
        self,
        work: impl FnOnce(Self) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let turn = self.pair.edits.clone().lock_owned().await;
        self.admit()?;
        to_its_end(turn, work(self)).await
    }

    /// Has both replicas do a call.
    pub(super) async fn on_both<C: Replicated>(
        &self,
        request: C,
    ) -> Result<(C::Reply, Option<C::Reply>)> {
        match join(self.on_backup(&request), request.clone().answer(&self.shard, None)).await {
            (Ok(backup @ None), own) => Ok((own?, backup)),
            (Ok(backup), Ok(own)) => Ok((own, backup)),
            (Ok(_), Err(own)) if own.code() == Code::Aborted => Err(own),
            (Ok(_), Err(own)) => {
                Err(Fault::BackupBehind
                    .because(format!("only it did not refuse: {}", own.message())))
            }
            (Err(backup), Err(own)) if backup.code() == own.code() => Err(own),
            (Err(backup), _) => Err(fault_of_backup(backup)),
        }
    }

    pub(super) async fn edit<C: Replicated>(self, request: C) -> Result<C::Reply> {
        self.in_turn(async |this| Ok(this.on_both(request).await?.0)).await
    }
}

/// Runs `work` as a task, and drops `guard` after it.
pub(super) async fn to_its_end<T: Send + 'static>(
    guard: impl Send + 'static,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let task = tokio::spawn(async move {
        let _guard = guard;
        work.await
    });
    task.await.map_err(|error| Status::aborted(error.to_string()))?
}
