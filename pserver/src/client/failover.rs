//! The way to a shard that has two replicas: calls follow the map, and report what they find.

use std::sync::Arc;
use std::time::Duration;

use rowferry_timeline::Track;
use tokio::time::{Instant, timeout};
use tonic::{Code, Status};

use super::link::RETRY_WINDOW;
use super::remote::{Dialling, Remote, reason, unreachable};
use super::settings::{Replication, Settings};
use crate::proto::{Caller, CatchUpRequest, HeartbeatRequest, JoinRequest, LeaveRequest, Replicas};
use crate::replica::{Arbiter, Duty, Event, Fault, Place, Replicated, Role, Route, is_loss};
use crate::shard::Call;
use crate::transport::{ClientError, unary};

/// A primary's last pass may be given up, and then the map does not change.
const PAUSE: Duration = Duration::from_millis(10);
/// A report that has had no effect for this long is made again.
const REPORT_TIMEOUT: Duration = Duration::from_millis(200);
/// These are the job's first and last calls, when no map is being kept.
const NO_FAILOVER: [&str; 2] = [JoinRequest::METHOD, LeaveRequest::METHOD];

pub(super) struct Failover {
    shard: usize,
    caller: Caller,
    /// By replica.
    servers: [Remote; 2],
    pub replicas: Replicas,
    arbiter: Arc<Arbiter>,
    patience: Duration,
}

impl Failover {
    pub(super) fn new(
        shard: usize,
        addresses: [&String; 2],
        Replication { arbiter, patience }: &Replication,
        settings: &Settings,
    ) -> Result<Self, ClientError> {
        let Settings { token, authority, .. } = settings;
        let dialling = Dialling::with_patience(token, authority.as_deref(), *patience);
        let [first, second] = addresses.map(|address| Remote::new(address, &dialling));
        Ok(Self {
            shard,
            caller: settings.caller.unwrap_or_default(),
            servers: [first?, second?],
            replicas: Replicas {
                addresses: addresses.map(String::clone).into(),
                token: token.clone(),
                authority: authority.clone().map(Into::into),
                patience_ms: patience.as_millis() as u64,
            },
            arbiter: arbiter.clone(),
            patience: *patience,
        })
    }

    pub(super) fn place(&self) -> Place {
        self.arbiter.places.borrow()[self.shard]
    }

    async fn moved_from(&self, place: Place) {
        // The sender lives in `self`, so this wait cannot fail.
        let _ = self.arbiter.places.subscribe().wait_for(|all| all[self.shard] != place).await;
    }

    /// Calls the primary once, unless the map moves on first.
    pub(super) async fn attempt<C: Replicated>(
        &self,
        place: Place,
        message: &C,
    ) -> Result<C::Reply, Status> {
        let role = if place.has_backup { Role::Primary } else { Role::Alone };
        let duty = Some(Duty { caller: self.caller, epoch: place.epoch, role });
        let route = Some(Route { replica: place.primary, duty });
        tokio::select! {
            biased;
            outcome = self.servers[place.primary].call(route, message) => outcome,
            () = self.moved_from(place) => Err(Fault::Moved.because("the map has moved on")),
        }
    }

    fn error(&self, replica: usize, code: Code, why: &str) -> ClientError {
        let address = &self.replicas.addresses[replica];
        ClientError::new(code, format!("shard {} at {address}: {why}", self.shard))
    }

    /// Repeats a call until a primary has answered it, or none is left.
    pub(super) async fn call<C: Replicated>(&self, message: &C) -> Result<C::Reply, ClientError> {
        // The epoch, and since when its primary has been out of reach.
        let mut trouble = None;
        loop {
            let place @ Place { epoch, primary, has_backup } = self.place();
            let start = Instant::now();
            let status = match self.attempt(place, message).await {
                Ok(reply) => return Ok(reply),
                Err(status) => status,
            };
            let mut has_lasted = || {
                trouble.take_if(|(earlier, _)| *earlier != epoch);
                trouble.get_or_insert((epoch, Instant::now())).1.elapsed() >= RETRY_WINDOW
            };
            let is_busy = status.metadata().contains_key(unary::RETRY_AFTER);
            let lost = match Fault::of(&status) {
                Some(Fault::Moved) => None,
                Some(Fault::LacksParts) => {
                    let mut error = self.error(primary, status.code(), status.message());
                    error.lacks_parts = true;
                    return Err(error);
                }
                Some(Fault::BackupSilent | Fault::BackupBehind) => Some(1 - primary),
                // Without a backup, the copy that is under way brings one.
                Some(Fault::PrimaryBehind) => has_backup.then_some(primary),
                _ if is_loss(&status) => Some(primary),
                _ if status.code() != Code::Unavailable => {
                    return Err(self.error(primary, status.code(), status.message()));
                }
                // A proxy answers like this for a server that is gone, or tires of a slow rank.
                _ if is_busy || start.elapsed() >= RETRY_WINDOW => None,
                _ => has_lasted().then_some(primary),
            };
            let mut pause = PAUSE;
            if let Some(replica) = lost {
                let is_silent = is_loss(&status) || Fault::of(&status) == Some(Fault::BackupSilent);
                if has_backup && !NO_FAILOVER.contains(&C::METHOD) {
                    let (shard, why) = (self.shard, reason(&status));
                    (self.arbiter.report)(Event::Lost { shard, epoch, replica, is_silent, why });
                    rowferry_timeline::since(
                        start.into(),
                        Track::Calls,
                        format_args!("lose a copy of shard {shard}"),
                    );
                    pause = REPORT_TIMEOUT;
                } else if has_lasted() {
                    return Err(self.give_up(place, replica, is_silent, &reason(&status)));
                }
            }
            let _ = timeout(pause, self.moved_from(place)).await;
        }
    }

    fn give_up(&self, place: Place, replica: usize, is_silent: bool, why: &str) -> ClientError {
        if place.has_backup {
            let why = if is_silent { unreachable(why) } else { why.to_owned() };
            return self.error(replica, Code::Unavailable, &why);
        }
        let [lost, other] = [replica, 1 - replica].map(|replica| &self.replicas.addresses[replica]);
        let why = format!(
            "both copies of shard {} are lost: that at {lost} ({why}), before that at {other} had caught up",
            self.shard
        );
        ClientError::new(Code::Unavailable, why)
    }

    /// Sees to it that the shard has two copies, while `is_running` says so.
    pub(super) async fn guard(&self, is_running: impl Fn() -> bool) {
        let shard = self.shard;
        while is_running() {
            let place = self.place();
            if place.has_backup {
                // A job that makes no calls just now finds its losses too.
                if timeout(self.patience / 5, self.moved_from(place)).await.is_err() && is_running()
                {
                    let _ = self.call(&HeartbeatRequest { caller: Some(self.caller) }).await;
                }
                continue;
            }
            let start = Instant::now();
            let pause = match self.attempt(place, &CatchUpRequest {}).await {
                Ok(_) => {
                    (self.arbiter.report)(Event::CaughtUp { shard, epoch: place.epoch });
                    rowferry_timeline::since(
                        start.into(),
                        Track::Calls,
                        format_args!("catch up shard {shard}"),
                    );
                    REPORT_TIMEOUT
                }
                Err(status) if Fault::of(&status) == Some(Fault::BackupBehind) => {
                    (self.arbiter.report)(Event::Stuck { shard, why: reason(&status) });
                    self.patience + start.elapsed()
                }
                Err(_) => self.patience / 50,
            };
            let _ = timeout(pause, self.moved_from(place)).await;
        }
    }
}
