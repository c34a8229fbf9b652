//! The answer to each call of the protocol.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use prost::Message;
use rowferry_serialization::{Envelope, Rope};
use rowferry_table::{LookAhead, PAGE_BYTES};
use rowferry_timeline::Track;
use tonic::Status;
use tonic::body::Body;

use super::state::Shard;
use super::{bundle, stash, storage};
use crate::catalog::requests::{self, Assignment, Read, SendPart};
use crate::catalog::{Lease, edits, queries};
use crate::host::compute;
use crate::limits;
use crate::proto::{self as rpc, Caller, Lookup, Rule, Seat};
use crate::replica::{self, Route};
use crate::round::exchange::{self, ExchangeInput};
use crate::round::step::{self, MaybeHeld};
use crate::transport::CallQuota;
use crate::transport::outbox::{encode, garbled};

type Result<T> = std::result::Result<T, Status>;

pub(crate) const SERVICE: &str = "rowferry.v1.ParameterServer";

/// A request of the protocol.
pub trait Call: Message + Default + Clone + 'static {
    type Reply: Message + Default + 'static;
    const METHOD: &str;

    /// Has a `shard` in this process answer. Only a call that came over the network has a `quota`.
    fn answer(
        self,
        shard: &Shard,
        quota: Option<&CallQuota>,
    ) -> impl Future<Output = Result<Self::Reply>> + Send;
}

/// Every call is timed, and every refusal is logged.
async fn timed<T>(
    shard: &Shard,
    method: &'static str,
    reply: impl Future<Output = Result<T>>,
) -> Result<T> {
    let start = std::time::Instant::now();
    let reply = reply.await;
    rowferry_timeline::since(start, Track::Answers, method);
    shard.calls.record(method, start.elapsed(), reply.as_ref().err());
    reply
}

macro_rules! methods {
    (
        |$shard:ident, $request:ident, $quota:ident|
        $($method:ident($input:ident) -> $output:ident = $reply:expr;)*
    ) => {
        $(impl Call for rpc::$input {
            type Reply = rpc::$output;
            const METHOD: &str = stringify!($method);

            #[allow(unused_variables)]
            async fn answer(
                self,
                $shard: &Shard,
                $quota: Option<&CallQuota>,
            ) -> Result<rpc::$output> {
                let $request = self;
                timed($shard, Self::METHOD, $reply).await
            }
        })*

        /// Answers a call from another process of this host.
        pub(crate) async fn answer_neighbour(shard: &Shard, method: &str, body: Rope) -> Result<Rope> {
            match method {
                $(stringify!($method) => {
                    let request = rpc::$input::decode(body).map_err(garbled)?;
                    Ok(encode(&request.answer(shard, None).await?))
                })*
                _ => Err(Status::unimplemented("the service has no such method")),
            }
        }

        /// Answers a call that came over the network.
        pub(crate) async fn answer_body(
            $shard: &Arc<Shard>,
            route: Route,
            method: &str,
            body: Body,
            quota: &CallQuota,
        ) -> Result<Body> {
            match method {
                $(stringify!($method) => {
                    let request: rpc::$input = quota.receive(method, body).await?;
                    Ok(quota.send(&Box::pin(replica::answer($shard, route, request, Some(quota))).await?))
                })*
                _ => Err(Status::unimplemented("the service has no such method")),
            }
        }
    };
}

methods! {
    |shard, request, quota|
    Join(JoinRequest) -> JoinReply = shard.on_join(request);
    Heartbeat(HeartbeatRequest) -> HeartbeatReply = shard.on_heartbeat(request);
    Leave(LeaveRequest) -> LeaveReply = shard.on_leave(request);
    Describe(DescribeRequest) -> DescribeReply = shard.on_describe(request);
    Declare(DeclareRequest) -> DeclareReply = shard.on_declare(request);
    DropTable(DropTableRequest) -> DropTableReply = shard.on_drop_table(request);
    Accept(AcceptRequest) -> AcceptReply = shard.on_accept(request);
    Prefetch(PrefetchRequest) -> PrefetchReply = shard.on_prefetch(request, quota);
    LookAhead(LookAheadRequest) -> LookAheadReply = shard.on_look_ahead(request);
    Send(SendRequest) -> SendReply = shard.on_send(request, quota);
    Commit(CommitRequest) -> CommitReply = shard.on_commit(request, quota);
    Set(SetRequest) -> SetReply = shard.on_set(request);
    Delete(DeleteRequest) -> DeleteReply = shard.on_delete(request);
    Contains(ContainsRequest) -> ContainsReply = shard.on_contains(request);
    Scan(ScanRequest) -> ScanReply = shard.on_scan(request, quota);
    GetState(GetStateRequest) -> GetStateReply = shard.on_get_state(request, quota);
    Measure(MeasureRequest) -> MeasureReply = shard.on_measure(request);
    TopK(TopKRequest) -> TopKReply = shard.on_top_k(request, quota);
    Exchange(ExchangeRequest) -> ExchangeReply = shard.on_exchange(request);
    Bundle(BundleRequest) -> BundleReply = bundle::answer(shard, request, quota);
    Summarize(SummarizeRequest) -> SummarizeReply = shard.on_summarize(request);
    Save(SaveRequest) -> SaveReply = shard.on_save(request);
    Publish(PublishRequest) -> PublishReply = shard.on_publish(request);
    Load(LoadRequest) -> LoadReply = shard.on_load(request);
    Stash(StashRequest) -> StashReply = shard.on_stash(request);
    GetStanding(GetStandingRequest) -> GetStandingReply = async { Ok(shard.catalog.standing_of(&request.table)) };
    CatchUp(CatchUpRequest) -> CatchUpReply = needs_route();
    Copy(CopyRequest) -> CopyReply = needs_route();
    Terminate(TerminateRequest) -> TerminateReply = shard.on_terminate(request);
}

async fn needs_route<T>() -> Result<T> {
    Err(Status::invalid_argument("only a job with replicas makes this call"))
}

fn only_part(seat: Option<Seat>) -> Seat {
    Seat { part: 0, is_last: true, ..seat.unwrap_or_default() }
}

impl Shard {
    /// Runs `work` off the I/O thread, since it may be long or wait for a table's lock.
    pub(crate) async fn offload<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        compute(self.executor(), usize::MAX, work).await
    }

    /// Rows that go over the network are read only once the server has room for them.
    async fn read(
        &self,
        worker: u32,
        reads: Vec<Read>,
        quota: Option<&CallQuota>,
    ) -> Result<Vec<Envelope>> {
        let values = reads.iter().map(Read::values).sum();
        if let Some(quota) = quota {
            quota.reserve_reply(values * size_of::<f32>()).await?;
        }
        let answer = move || reads.iter().map(|read| read.answer(worker)).collect();
        compute(self.executor(), values, answer).await
    }

    async fn on_look_ahead(&self, request: rpc::LookAheadRequest) -> Result<rpc::LookAheadReply> {
        let (entry, ids) = requests::check_ids(&self.catalog, &request.ids.unwrap_or_default())?;
        // It mostly waits, so it takes no thread from the steps.
        let read = tokio::task::spawn_blocking(move || {
            let rows = entry.table.read().look_ahead(bytemuck::cast_slice(&ids));
            rows.map(LookAhead::run)
        });
        read.await.map_err(|why| Status::internal(why.to_string()))?;
        Ok(rpc::LookAheadReply {})
    }

    async fn on_join(&self, request: rpc::JoinRequest) -> Result<rpc::JoinReply> {
        let job = request.caller.unwrap_or_default().job;
        self.catalog.take_position(request.position.unwrap_or_default(), job)?;
        self.jobs.join(&request, None, false).map(|()| rpc::JoinReply {})
    }

    async fn on_leave(&self, request: rpc::LeaveRequest) -> Result<rpc::LeaveReply> {
        let caller = request.caller.unwrap_or_default();
        if request.has_finished && self.jobs.find(request.caller).is_ok() {
            for entry in self.catalog.entries() {
                entry.ownership.lock().note_finished(caller.job);
            }
        }
        self.jobs.leave(caller);
        Ok(rpc::LeaveReply {})
    }

    fn lease_of(&self, caller: Option<Caller>) -> Result<Option<Arc<Lease>>> {
        if caller.is_none() {
            return Ok(None);
        }
        Ok(Some(self.jobs.find(caller)?.lease.clone()))
    }

    async fn on_heartbeat(&self, request: rpc::HeartbeatRequest) -> Result<rpc::HeartbeatReply> {
        self.jobs.find(request.caller).map(|_| rpc::HeartbeatReply {})
    }

    async fn on_describe(&self, _: rpc::DescribeRequest) -> Result<rpc::DescribeReply> {
        let own = self.catalog.clone();
        let second = self.second().map(|second| second.catalog.clone());
        let describe = move || {
            let second = second.map(|second| Box::new(second.describe()));
            Ok(rpc::DescribeReply { second, ..own.describe() })
        };
        self.offload(describe).await
    }

    async fn on_declare(&self, request: rpc::DeclareRequest) -> Result<rpc::DeclareReply> {
        let job = self.lease_of(request.caller)?;
        let table = request.table.unwrap_or_default();
        let entry = self.catalog.declare(table.clone())?;
        let new_cap =
            table.max_bytes.filter(|_| table.max_bytes != entry.declared.lock().max_bytes);
        if job.is_some() && table.rule() != Rule::None || new_cap.is_some() {
            self.unless_closed(entry.take(job.as_ref())).await?;
        }
        if let Some(job) = job.filter(|_| table.rule() == Rule::None) {
            entry.ownership.lock().share(&job);
        }
        let second_position = self.second().and_then(|second| second.catalog.position());
        let second = self.second().map(|second| second.catalog.standing_of(&table.name));
        let declare = move || {
            if let Some(bytes) = new_cap {
                entry.move_cap(bytes);
            }
            let state = entry.state();
            let may_refuse = entry.may_refuse;
            Ok(rpc::DeclareReply {
                may_refuse,
                steps: state.steps,
                state: Some(state),
                second_position,
                second,
            })
        };
        self.offload(declare).await
    }

    async fn on_drop_table(&self, request: rpc::DropTableRequest) -> Result<rpc::DropTableReply> {
        let Ok(entry) = self.catalog.find(&request.table) else {
            return Ok(rpc::DropTableReply { state: None });
        };
        let job = self.lease_of(request.caller)?;
        self.unless_closed(entry.take(job.as_ref())).await?;
        if let Some(worker) = request.released_by {
            let workers = self.jobs.find(request.caller)?.workers;
            let mut released = entry.released_by.lock();
            released.extend(Some(worker).filter(|&worker| (worker as usize) < workers));
            if released.len() < workers {
                return Ok(rpc::DropTableReply { state: None });
            }
        }
        let catalog = self.catalog.clone();
        let remove = move || {
            if request.only_check {
                Ok(entry.state())
            } else {
                catalog.remove(&entry, job.as_ref())
            }
        };
        let state = self.offload(remove).await?;
        self.has_freed_memory.store(true, Relaxed);
        Ok(rpc::DropTableReply { state: Some(state) })
    }

    async fn on_accept(&self, request: rpc::AcceptRequest) -> Result<rpc::AcceptReply> {
        let entry = self.catalog.find(&request.table)?;
        self.unless_closed(entry.take(None)).await?;
        entry.note_changer(None);
        entry.history.lock().restart(request.version);
        tracing::warn!(table = ?entry.name(), "a client accepted the rows as they are");
        Ok(rpc::AcceptReply {})
    }

    async fn on_prefetch(
        &self,
        request: rpc::PrefetchRequest,
        quota: Option<&CallQuota>,
    ) -> Result<rpc::PrefetchReply> {
        let job =
            if request.caller.is_some() { Some(self.jobs.find(request.caller)?) } else { None };
        let reads = Read::check_all(&self.catalog, &request.lookups)?;
        for version in &request.after {
            let job =
                job.as_ref().ok_or_else(|| Status::invalid_argument("`after` needs `caller`"))?;
            let barrier = job.optimizers.get(&version.optimizer)?;
            self.unless_closed(barrier.wait_for_round(version.round)).await?;
        }
        Ok(rpc::PrefetchReply { rows: self.read(0, reads, quota).await? })
    }

    async fn on_send(
        &self,
        mut request: rpc::SendRequest,
        quota: Option<&CallQuota>,
    ) -> Result<rpc::SendReply> {
        let seat = request.seat.take().unwrap_or_default();
        let lookups = std::mem::take(&mut request.lookups);
        let wants_norms = request.wants_norms;
        if !seat.is_last && !lookups.is_empty() {
            return Err(Status::invalid_argument("only the last part of a send may have lookups"));
        }
        let (held, reads) =
            self.join_round(&seat, || SendPart::check(&self.catalog, request), &lookups).await?;
        let rows = self.read(seat.worker, reads, quota).await?;
        let Some(held) = held else { return Ok(rpc::SendReply { rows, ..Default::default() }) };
        let squared_norms = held.squared_norms(self.catalog.partitions().len());
        let norms = if wants_norms { held.norms() } else { Vec::new() };
        let refusal = held.refusal.clone().unwrap_or_default();
        Ok(rpc::SendReply { rows, squared_norms, refusal, norms })
    }

    async fn on_commit(
        &self,
        request: rpc::CommitRequest,
        quota: Option<&CallQuota>,
    ) -> Result<rpc::CommitReply> {
        let seat = only_part(request.seat);
        let decision = || SendPart::decision(request.scale);
        let (_, reads) = self.join_round(&seat, decision, &request.lookups).await?;
        Ok(rpc::CommitReply { rows: self.read(seat.worker, reads, quota).await? })
    }

    /// Checks all of a worker's request before any of it counts, then waits for the round to end.
    async fn join_round(
        &self,
        seat: &Seat,
        check: impl FnOnce() -> Result<SendPart>,
        lookups: &[Lookup],
    ) -> Result<(MaybeHeld, Vec<Read>)> {
        let job = self.jobs.find(seat.caller)?;
        let barrier = job.optimizers.get(&seat.optimizer)?;
        let lease = job.lease.clone();
        let part = check()?;
        let reads = Read::check_all(&self.catalog, lookups)?;
        let catalog = self.catalog.clone();
        let close = move |held: Option<MaybeHeld>, sends| {
            step::close(&lease, &catalog, held.flatten(), sends)
        };
        let arrival = barrier.arrive(self.executor(), seat, part, step::cost, close);
        Ok((self.unless_closed(arrival).await?.flatten(), reads))
    }

    async fn on_set(&self, request: rpc::SetRequest) -> Result<rpc::SetReply> {
        let job = self.lease_of(request.caller)?;
        let assignment = Assignment::check(&self.catalog, request)?;
        self.unless_closed(assignment.entry.take(job.as_ref())).await?;
        let values = assignment.values.len();
        compute(self.executor(), values, move || edits::set(&assignment, job.as_ref())).await?;
        Ok(rpc::SetReply {})
    }

    async fn on_delete(&self, request: rpc::DeleteRequest) -> Result<rpc::DeleteReply> {
        let job = self.lease_of(request.caller)?;
        let (entry, ids) = requests::check_ids(&self.catalog, &request.ids.unwrap_or_default())?;
        self.unless_closed(entry.take(job.as_ref())).await?;
        let delete = move || edits::delete(&entry, bytemuck::cast_slice(&ids), job.as_ref());
        self.offload(delete).await.map(|()| rpc::DeleteReply {})
    }

    async fn on_contains(&self, request: rpc::ContainsRequest) -> Result<rpc::ContainsReply> {
        let (entry, ids) = requests::check_ids(&self.catalog, &request.ids.unwrap_or_default())?;
        self.offload(move || edits::contains(&entry, bytemuck::cast_slice(&ids))).await
    }

    async fn on_scan(
        &self,
        request: rpc::ScanRequest,
        quota: Option<&CallQuota>,
    ) -> Result<rpc::ScanReply> {
        let entry = self.catalog.find(&request.table)?;
        if let Some(quota) = quota {
            quota.reserve_reply(PAGE_BYTES).await?;
        }
        self.offload(move || edits::scan(&entry, request.cursor)).await
    }

    async fn on_get_state(
        &self,
        request: rpc::GetStateRequest,
        quota: Option<&CallQuota>,
    ) -> Result<rpc::GetStateReply> {
        let (entry, ids) = requests::check_ids(&self.catalog, &request.ids.unwrap_or_default())?;
        let bytes = ids.len() * entry.spec.state_width() * size_of::<f32>();
        requests::check_reply_fits(bytes)?;
        if let Some(quota) = quota {
            quota.reserve_reply(bytes).await?;
        }
        self.offload(move || queries::get_state(&entry, bytemuck::cast_slice(&ids))).await
    }

    async fn on_measure(&self, request: rpc::MeasureRequest) -> Result<rpc::MeasureReply> {
        let entry = self.catalog.find(&request.table)?;
        self.offload(move || queries::measure(&entry)).await
    }

    async fn on_top_k(
        &self,
        request: rpc::TopKRequest,
        quota: Option<&CallQuota>,
    ) -> Result<rpc::TopKReply> {
        let entry = self.catalog.find(request.queries.as_ref().map_or("", Envelope::name))?;
        if let Some(quota) = quota {
            quota.reserve_reply(limits::MATCHES * (size_of::<u64>() + size_of::<f32>())).await?;
        }
        self.offload(move || queries::top_k(&entry, request)).await
    }

    async fn on_exchange(&self, mut request: rpc::ExchangeRequest) -> Result<rpc::ExchangeReply> {
        let seat = only_part(request.seat.take());
        let channel = self.jobs.find(seat.caller)?.channels.get(&seat.optimizer)?;
        let input = ExchangeInput::check(request)?;
        // A fold runs at memory speed, and the client keeps it small enough for the I/O thread.
        let cost = |_: &ExchangeInput| 0;
        let close = |_, all| exchange::combine(all);
        let arrival = channel.arrive(self.executor(), &seat, input, cost, close);
        let combined = self.unless_closed(arrival).await?.unwrap_or_default();
        Ok(rpc::ExchangeReply { data: exchange::answer(&combined, seat.worker as usize)? })
    }

    async fn on_summarize(&self, request: rpc::SummarizeRequest) -> Result<rpc::SummarizeReply> {
        let entry = self.catalog.find(&request.table)?;
        self.offload(move || edits::summarize(&entry)).await
    }

    async fn on_save(&self, request: rpc::SaveRequest) -> Result<rpc::SaveReply> {
        self.jobs.find(request.caller)?;
        let entries = request.tables.iter().map(|name| self.catalog.find(name));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        let storage = self.storage.clone();
        let save = move |executor: &_| storage::save(&storage, &entries, &request, executor);
        self.unless_closed(storage::on_own_threads(self.executor().threads(), save)).await
    }

    async fn on_publish(&self, request: rpc::PublishRequest) -> Result<rpc::PublishReply> {
        self.jobs.find(request.caller)?;
        let entries = self.catalog.entries();
        let storage = self.storage.clone();
        self.offload(move || storage::publish(&storage, &entries, &request)).await?;
        Ok(rpc::PublishReply {})
    }

    async fn on_load(&self, request: rpc::LoadRequest) -> Result<rpc::LoadReply> {
        let job = self.jobs.find(request.caller)?.lease.clone();
        let entry = self.catalog.find(request.table.as_ref().map_or("", |table| &table.name))?;
        self.unless_closed(entry.take(Some(&job))).await?;
        let storage = self.storage.clone();
        let load = move |executor: &_| storage::load(&storage, &entry, &job, request, executor);
        self.unless_closed(storage::on_own_threads(self.executor().threads(), load)).await?;
        Ok(rpc::LoadReply {})
    }

    async fn on_stash(&self, request: rpc::StashRequest) -> Result<rpc::StashReply> {
        let job = self.jobs.find(request.caller)?;
        let entry = self.catalog.find(&request.table)?;
        self.unless_closed(entry.take(Some(&job.lease))).await?;
        let storage = self.storage.clone();
        let work = move |executor: &_| stash::answer(&storage, &entry, &job, request, executor);
        self.unless_closed(storage::on_own_threads(self.executor().threads(), work)).await?;
        Ok(rpc::StashReply {})
    }

    async fn on_terminate(&self, _: rpc::TerminateRequest) -> Result<rpc::TerminateReply> {
        tracing::info!("a client asked the server to stop");
        self.close();
        Ok(rpc::TerminateReply {})
    }
}
