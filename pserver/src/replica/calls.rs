//! What each call of the protocol means to a shard that has two replicas.

use std::sync::Arc;

use rowferry_serialization::Envelope;
use tonic::Status;

use super::pair::{Called, Pair, State, fault_of_backup};
use super::route::{Duty, Fault, Role, Route};
use super::{catch_up, fence, receive};
use crate::proto::*;
use crate::shard::{Call, Shard};
use crate::transport::CallQuota;

type Result<T> = std::result::Result<T, Status>;

/// Where a call of a job with replicas has arrived.
#[derive(Clone, Copy)]
pub(crate) struct At<'a> {
    pub(super) shard: &'a Arc<Shard>,
    pub(super) replica: usize,
    pub(super) duty: Duty,
    quota: Option<&'a CallQuota>,
}

impl At<'_> {
    pub(super) fn called(self) -> Result<Called> {
        Called::find(self.shard, self.duty)
    }
}

pub(crate) trait Replicated: Call {
    /// The tables whose rows it reads.
    fn tables(&self) -> Vec<&str> {
        Vec::new()
    }

    fn answer_as_replica(self, at: At<'_>) -> impl Future<Output = Result<Self::Reply>> + Send;
}

/// Has the replica that `route` names answer.
pub(crate) async fn answer<C: Replicated>(
    server: &Arc<Shard>,
    Route { replica, duty }: Route,
    request: C,
    quota: Option<&CallQuota>,
) -> Result<C::Reply> {
    let shard = if replica == 0 { server } else { server.second_or_new() };
    let Some(duty) = duty else {
        fence::check(shard, request.tables()).await?;
        return request.answer(shard, quota).await;
    };
    request.answer_as_replica(At { shard, replica, duty, quota }).await
}

fn named(variable: &Option<Envelope>) -> Vec<&str> {
    variable.iter().map(Envelope::name).collect()
}

macro_rules! reads {
    (|$it:ident| $($request:ident: $tables:expr;)*) => {$(
        impl Replicated for $request {
            #[allow(unused_variables)]
            fn tables(&self) -> Vec<&str> {
                let $it = self;
                $tables
            }

            async fn answer_as_replica(self, at: At<'_>) -> Result<Self::Reply> {
                at.called()?.read(self, at.quota).await
            }
        }
    )*};
}

reads! {
    |it|
    // A job has compared the copies when it declared the table.
    PrefetchRequest: it.lookups.iter().filter(|_| it.caller.is_none()).flat_map(|it| named(&it.ids)).collect();
    ContainsRequest: named(&it.ids);
    GetStateRequest: named(&it.ids);
    TopKRequest: named(&it.queries);
    ScanRequest: vec![&it.table];
    MeasureRequest: vec![&it.table];
    SummarizeRequest: vec![&it.table];
    DescribeRequest: Vec::new();
    GetStandingRequest: Vec::new();
    HeartbeatRequest: Vec::new();
    LookAheadRequest: Vec::new();
}

macro_rules! answers {
    (|$it:ident, $at:ident| $($($request:ident),+ => $reply:expr;)*) => {$($(
        impl Replicated for $request {
            #[allow(unused_variables)]
            async fn answer_as_replica(self, $at: At<'_>) -> Result<Self::Reply> {
                let $it = self;
                $reply.await
            }
        }
    )+)*};
}

answers! {
    |request, at|
    SetRequest, DeleteRequest, DropTableRequest, AcceptRequest, LoadRequest, StashRequest =>
        at.called()?.edit(request);
    JoinRequest => join(request, at);
    LeaveRequest => leave(request, at.called()?);
    DeclareRequest => at.called()?.in_turn(|called| declare(request, called));
    SendRequest => send(request, at);
    CommitRequest => commit(request, at);
    ExchangeRequest => exchange(request, at);
    // Only the primary writes files. A backup that takes over writes a full checkpoint.
    SaveRequest => at.called()?.read(SaveRequest { epoch: at.duty.epoch, ..request }, None);
    PublishRequest => at.called()?.in_turn(|called| publish(request, called));
    CatchUpRequest => catch_up::answer(at.called()?);
    CopyRequest => receive::answer(request, at);
    BundleRequest, TerminateRequest =>
        async { Err(Status::invalid_argument("a job with replicas does not make this call")) };
}

/// Gives a replica a job, unless it has it.
pub(super) fn introduce(request: &JoinRequest, at: At<'_>, state: State, anew: bool) -> Result<()> {
    if at.shard.catalog.resources.evicts() {
        return Err(Status::invalid_argument(
            "under a server's --when-full evict, two copies would lose different rows; give the \
             cap to the tables instead, or use one replica",
        ));
    }
    let request = &JoinRequest { caller: Some(at.duty.caller), ..request.clone() };
    at.shard.catalog.take_position(request.position.unwrap_or_default(), at.duty.caller.job)?;
    at.shard.jobs.join(request, Some(Arc::new(Pair::new(at.replica, request, state)?)), anew)
}

async fn join(request: JoinRequest, at: At<'_>) -> Result<JoinReply> {
    let state = State { epoch: at.duty.epoch, is_paused: false, copy: None };
    introduce(&request, at, state, false)?;
    let called = at.called()?;
    called.admit()?;
    if at.duty.role == Role::Primary {
        called.pair.call(Some(at.duty), &request).await.map_err(fault_of_backup)?;
    }
    Ok(JoinReply {})
}

async fn leave(request: LeaveRequest, called: Called) -> Result<LeaveReply> {
    called.admit()?;
    if request.has_finished && called.duty.role != Role::Alone {
        for entry in called.tables() {
            entry.standing.lock().known.is_settled = true;
        }
    }
    Ok(called.on_both(request).await?.0)
}

/// The first declaration of a table in a job finds out which copy to go on with.
async fn declare(request: DeclareRequest, called: Called) -> Result<DeclareReply> {
    let Called { shard, job, duty, .. } = &called;
    let name = request.table.as_ref().map_or("", |table| &table.name).to_owned();
    let is_open = shard.catalog.find(&name).is_ok_and(|entry| entry.is_open_for(duty.caller));
    let mut term = shard.catalog.standing_of(&name).standing.map_or(0, |own| own.term);
    if !is_open && duty.role != Role::Backup {
        term = term.max(compare(&name, &called).await?);
    }
    let (mut own, backup) = called.on_both(request).await?;
    own.may_refuse |= backup.is_some_and(|backup| backup.may_refuse);
    let entry = shard.catalog.find(&name)?;
    if !is_open {
        // A copy replaces the rows, so even a frozen table cannot be shared.
        entry.take(Some(&job.lease)).await?;
        // The epoch stays while the standing is written.
        let state = called.pair.state.borrow();
        let is_alone = duty.role == Role::Alone || state.epoch != duty.epoch;
        entry.open(duty.caller, (term + u64::from(is_alone)).max(1), is_alone);
    }
    Ok(own)
}

/// Refuses unless this copy is the one to go on with. Returns the other's term.
async fn compare(table: &str, called: &Called) -> Result<u64> {
    let own = called.shard.catalog.standing_of(table);
    let is_alone = called.duty.role == Role::Alone;
    let request = GetStandingRequest { table: table.to_owned() };
    let other = match called.pair.call(None, &request).await {
        Ok(other) => other,
        Err(status) if !is_alone => return Err(fault_of_backup(status)),
        Err(_) if own.standing.is_none_or(|own| own.term == 0 || own.is_alone) => return Ok(0),
        Err(_) => {
            return Err(Status::failed_precondition(format!(
                "the other copy of table {table:?} cannot be reached, and may be newer; start its server"
            )));
        }
    };
    if other.rank() > own.rank() {
        return Err(Fault::PrimaryBehind.because(format!("its table {table:?} is older")));
    }
    let are_alike = own == other && own.standing.is_none_or(|own| own.is_settled);
    if !is_alone && !are_alike {
        return Err(Fault::BackupBehind.because(format!("it must first get table {table:?}")));
    }
    Ok(other.standing.map_or(0, |other| other.term))
}

/// The backup learns where the rows are saved, so that it can say so once it is alone.
async fn publish(request: PublishRequest, called: Called) -> Result<PublishReply> {
    let reply = request.clone().answer(&called.shard, None).await?;
    let (tables, given) = (called.tables(), request.saved.clone());
    let exchange = move || {
        for (entry, saved) in
            tables.iter().flat_map(|entry| given.iter().map(move |it| (entry, it)))
        {
            entry.take_saved_as(saved);
        }
        Ok(tables.iter().map(|entry| entry.saved_as()).collect())
    };
    let saved = called.shard.offload(exchange).await?;
    if called.duty.role == Role::Primary {
        let request = PublishRequest { saved, ..request };
        called.pair.call(Some(called.duty), &request).await.map_err(fault_of_backup)?;
    }
    Ok(reply)
}

async fn send(request: SendRequest, at: At<'_>) -> Result<SendReply> {
    let forwarded = SendRequest { lookups: Vec::new(), wants_norms: false, ..request.clone() };
    let (mut own, backup) = at.called()?.round(request, forwarded, at.quota).await?;
    if let Some(backup) = backup.filter(|_| own.refusal.is_empty()) {
        own.refusal = backup.refusal;
    }
    Ok(own)
}

async fn commit(request: CommitRequest, at: At<'_>) -> Result<CommitReply> {
    let forwarded = CommitRequest { lookups: Vec::new(), ..request.clone() };
    Ok(at.called()?.round(request, forwarded, at.quota).await?.0)
}

async fn exchange(request: ExchangeRequest, at: At<'_>) -> Result<ExchangeReply> {
    let (own, _) = at.called()?.round(request.clone(), request, at.quota).await?;
    Ok(if at.duty.role == Role::Backup { ExchangeReply::default() } else { own })
}
