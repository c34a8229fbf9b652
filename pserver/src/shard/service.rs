//! The answer to each call of the protocol.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use prost::Message;
use rowferry_kernels::Executor;
use rowferry_serialization::Envelope;
use rowferry_timeline::Track;
use tonic::Status;
use tonic::body::Body;

use super::exchange::{self, Offer};
use super::lease::Lease;
use super::requests::{self, Assignment, Delivery, Read};
use super::step::{self, Held};
use super::{Shard, compute, storage, upkeep};
use crate::proto::{self as rpc, Caller, Lookup, Rule, Seat};
use crate::server::Allowance;
use crate::table::PAGE_BYTES;

type Result<T> = std::result::Result<T, Status>;

pub(crate) const SERVICE: &str = "rowferry.v1.ParameterServer";

/// A request of the protocol.
pub trait Call: Message + Default + Clone {
    /// What answers it.
    type Reply: Message + Default;
    /// The name of its method.
    const METHOD: &str;

    /// Has a `shard` in this process answer.
    fn answer(self, shard: &Shard) -> impl Future<Output = Result<Self::Reply>> + Send;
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
        |$shard:ident, $request:ident, $allowance:ident|
        $($method:ident($input:ident) -> $output:ident = $reply:expr;)*
    ) => {
        $(impl Call for rpc::$input {
            type Reply = rpc::$output;
            const METHOD: &str = stringify!($method);

            #[allow(unused_variables)]
            async fn answer(self, $shard: &Shard) -> Result<rpc::$output> {
                let ($request, $allowance) = (self, None::<&Allowance>);
                timed($shard, Self::METHOD, $reply).await
            }
        })*

        /// Answers a call that came over the network.
        pub(crate) async fn answer_body(
            $shard: &Shard,
            method: &str,
            body: Body,
            allowance: &Allowance,
        ) -> Result<Body> {
            let $allowance = Some(allowance);
            match method {
                $(stringify!($method) => {
                    let $request: rpc::$input = allowance.receive(method, body).await?;
                    Ok(allowance.send(&timed($shard, stringify!($method), $reply).await?))
                })*
                _ => Err(Status::unimplemented("the service has no such method")),
            }
        }
    };
}

methods! {
    |shard, request, allowance|
    Join(JoinRequest) -> JoinReply = shard.on_join(request);
    Heartbeat(HeartbeatRequest) -> HeartbeatReply = shard.on_heartbeat(request);
    Leave(LeaveRequest) -> LeaveReply = shard.on_leave(request);
    Describe(DescribeRequest) -> DescribeReply = shard.on_describe(request);
    Declare(DeclareRequest) -> DeclareReply = shard.on_declare(request);
    DropTable(DropTableRequest) -> DropTableReply = shard.on_drop_table(request);
    Accept(AcceptRequest) -> AcceptReply = shard.on_accept(request);
    Prefetch(PrefetchRequest) -> PrefetchReply = shard.on_prefetch(request, allowance);
    Send(SendRequest) -> SendReply = shard.on_send(request, allowance);
    Commit(CommitRequest) -> CommitReply = shard.on_commit(request, allowance);
    Set(SetRequest) -> SetReply = shard.on_set(request);
    Delete(DeleteRequest) -> DeleteReply = shard.on_delete(request);
    Scan(ScanRequest) -> ScanReply = shard.on_scan(request, allowance);
    Exchange(ExchangeRequest) -> ExchangeReply = shard.on_exchange(request);
    Summarize(SummarizeRequest) -> SummarizeReply = shard.on_summarize(request);
    Save(SaveRequest) -> SaveReply = shard.on_save(request);
    Publish(PublishRequest) -> PublishReply = shard.on_publish(request);
    Load(LoadRequest) -> LoadReply = shard.on_load(request);
    Terminate(TerminateRequest) -> TerminateReply = shard.on_terminate(request);
}

/// Rows that go over the network are read only once the server has room for them.
async fn read(
    executor: &Executor,
    reads: Vec<Read>,
    allowance: Option<&Allowance>,
) -> Result<Vec<Envelope>> {
    let values = reads.iter().map(Read::values).sum();
    if let Some(allowance) = allowance {
        allowance.reserve_reply(values * size_of::<f32>()).await?;
    }
    compute(executor, values, move || reads.iter().map(Read::answer).collect()).await
}

fn only_part(seat: Option<Seat>) -> Seat {
    Seat { part: 0, is_last: true, ..seat.unwrap_or_default() }
}

impl Shard {
    async fn on_join(&self, request: rpc::JoinRequest) -> Result<rpc::JoinReply> {
        self.catalog.take_position(
            request.position.unwrap_or_default(),
            request.caller.unwrap_or_default().job,
        )?;
        self.jobs.join(&request).map(|()| rpc::JoinReply {})
    }

    async fn on_leave(&self, request: rpc::LeaveRequest) -> Result<rpc::LeaveReply> {
        let caller = request.caller.unwrap_or_default();
        if request.has_finished && self.jobs.find(caller).is_ok() {
            for entry in self.catalog.entries() {
                entry.ownership.lock().note_finished(caller.job);
            }
        }
        self.jobs.leave(caller);
        Ok(rpc::LeaveReply {})
    }

    fn lease_of(&self, caller: Option<Caller>) -> Result<Option<Arc<Lease>>> {
        caller.map(|caller| Ok(self.jobs.find(caller)?.lease.clone())).transpose()
    }

    async fn on_heartbeat(&self, request: rpc::HeartbeatRequest) -> Result<rpc::HeartbeatReply> {
        self.jobs.find(request.caller.unwrap_or_default()).map(|_| rpc::HeartbeatReply {})
    }

    async fn on_describe(&self, _: rpc::DescribeRequest) -> Result<rpc::DescribeReply> {
        let (position, entries) = (self.catalog.position(), self.catalog.entries());
        let describe = move || {
            let (tables, states) = entries.iter().map(|it| (it.declared(), it.state())).unzip();
            Ok(rpc::DescribeReply { position, tables, states })
        };
        compute(&self.catalog.executor, usize::MAX, describe).await
    }

    async fn on_declare(&self, request: rpc::DeclareRequest) -> Result<rpc::DeclareReply> {
        let (job, table) = (self.lease_of(request.caller)?, request.table.unwrap_or_default());
        let entry = self.catalog.declare(table.clone())?;
        let new_cap = table.max_bytes.filter(|_| table.max_bytes != entry.declared().max_bytes);
        if job.is_some() && table.rule() != Rule::None || new_cap.is_some() {
            self.unless_closed(entry.take(job.as_ref())).await?;
        }
        if let Some(job) = job.filter(|_| table.rule() == Rule::None) {
            entry.ownership.lock().share(&job);
        }
        let declare = move || {
            if let Some(bytes) = new_cap {
                entry.move_cap(bytes);
            }
            let (may_refuse, state) = (entry.may_refuse, entry.state());
            Ok(rpc::DeclareReply { may_refuse, steps: state.steps, state: Some(state) })
        };
        compute(&self.catalog.executor, usize::MAX, declare).await
    }

    async fn on_drop_table(&self, request: rpc::DropTableRequest) -> Result<rpc::DropTableReply> {
        let Ok(entry) = self.catalog.find(&request.table) else {
            return Ok(rpc::DropTableReply { state: None });
        };
        self.unless_closed(entry.take(None)).await?;
        let catalog = self.catalog.clone();
        let remove =
            move || if request.only_check { Ok(entry.state()) } else { catalog.remove(&entry) };
        let state = compute(&self.catalog.executor, usize::MAX, remove).await?;
        self.has_freed_memory.store(true, Relaxed);
        Ok(rpc::DropTableReply { state: Some(state) })
    }

    async fn on_accept(&self, request: rpc::AcceptRequest) -> Result<rpc::AcceptReply> {
        let entry = self.catalog.find(&request.table)?;
        self.unless_closed(entry.take(None)).await?;
        entry.history.lock().restart(request.version);
        tracing::warn!(table = ?entry.name(), "a client accepted the rows as they are");
        Ok(rpc::AcceptReply {})
    }

    async fn on_prefetch(
        &self,
        request: rpc::PrefetchRequest,
        allowance: Option<&Allowance>,
    ) -> Result<rpc::PrefetchReply> {
        let job = request.caller.map(|caller| self.jobs.find(caller)).transpose()?;
        let reads = Read::check_all(&self.catalog, &request.lookups)?;
        for version in &request.after {
            let job =
                job.as_ref().ok_or_else(|| Status::invalid_argument("`after` needs `caller`"))?;
            self.unless_closed(job.optimizers.get(&version.optimizer)?.reached(version.round))
                .await?;
        }
        Ok(rpc::PrefetchReply { rows: read(&self.catalog.executor, reads, allowance).await? })
    }

    async fn on_send(
        &self,
        mut request: rpc::SendRequest,
        allowance: Option<&Allowance>,
    ) -> Result<rpc::SendReply> {
        let (seat, lookups) =
            (request.seat.take().unwrap_or_default(), std::mem::take(&mut request.lookups));
        if !seat.is_last && !lookups.is_empty() {
            return Err(Status::invalid_argument("only the last part of a send may have lookups"));
        }
        let (held, reads) =
            self.take_part(&seat, || Delivery::check(&self.catalog, request), &lookups).await?;
        let rows = read(&self.catalog.executor, reads, allowance).await?;
        let squared_norms =
            held.as_ref().map(|staged| staged.squared_norms.clone()).unwrap_or_default();
        let refusal = held.and_then(|staged| staged.refusal.clone()).unwrap_or_default();
        Ok(rpc::SendReply { rows, squared_norms, refusal })
    }

    async fn on_commit(
        &self,
        request: rpc::CommitRequest,
        allowance: Option<&Allowance>,
    ) -> Result<rpc::CommitReply> {
        let (seat, decision) = (only_part(request.seat), || Delivery::decision(request.scale));
        let (_, reads) = self.take_part(&seat, decision, &request.lookups).await?;
        Ok(rpc::CommitReply { rows: read(&self.catalog.executor, reads, allowance).await? })
    }

    /// Checks all of a worker's request before any of it counts, then waits for the round to end.
    async fn take_part(
        &self,
        seat: &Seat,
        check: impl FnOnce() -> Result<Delivery>,
        lookups: &[Lookup],
    ) -> Result<(Held, Vec<Read>)> {
        let job = self.jobs.find(seat.caller.unwrap_or_default())?;
        let (meeting, lease) = (job.optimizers.get(&seat.optimizer)?, job.lease.clone());
        let (delivery, reads) = (check()?, Read::check_all(&self.catalog, lookups)?);
        let catalog = self.catalog.clone();
        let close = move |held: Option<Held>, sends| {
            let _applying = catalog.applying.read();
            step::close(&lease, catalog.partitions(), &catalog.executor, held.flatten(), sends)
        };
        let held = self
            .unless_closed(meeting.attend(&self.catalog.executor, seat, delivery, close))
            .await?;
        Ok((held.flatten(), reads))
    }

    async fn on_set(&self, request: rpc::SetRequest) -> Result<rpc::SetReply> {
        let job = self.lease_of(request.caller)?;
        let assignment = Assignment::check(&self.catalog, request)?;
        self.unless_closed(assignment.entry.take(job.as_ref())).await?;
        compute(&self.catalog.executor, assignment.values.len(), move || {
            upkeep::set(&assignment, job.as_ref())
        })
        .await?;
        Ok(rpc::SetReply {})
    }

    async fn on_delete(&self, request: rpc::DeleteRequest) -> Result<rpc::DeleteReply> {
        let job = self.lease_of(request.caller)?;
        let (entry, ids) = requests::check_ids(&self.catalog, &request.ids.unwrap_or_default())?;
        self.unless_closed(entry.take(job.as_ref())).await?;
        let delete = move || upkeep::delete(&entry, bytemuck::cast_slice(&ids), job.as_ref());
        compute(&self.catalog.executor, usize::MAX, delete).await.map(|()| rpc::DeleteReply {})
    }

    async fn on_scan(
        &self,
        request: rpc::ScanRequest,
        allowance: Option<&Allowance>,
    ) -> Result<rpc::ScanReply> {
        let entry = self.catalog.find(&request.table)?;
        if let Some(allowance) = allowance {
            allowance.reserve_reply(PAGE_BYTES).await?;
        }
        compute(&self.catalog.executor, usize::MAX, move || upkeep::scan(&entry, request.cursor))
            .await
    }

    async fn on_exchange(&self, mut request: rpc::ExchangeRequest) -> Result<rpc::ExchangeReply> {
        let seat = only_part(request.seat.take());
        let channel =
            self.jobs.find(seat.caller.unwrap_or_default())?.channels.get(&seat.optimizer)?;
        let attendance =
            channel.attend(&self.catalog.executor, &seat, Offer::check(request)?, |_, offers| {
                exchange::combine(offers)
            });
        let combined = self.unless_closed(attendance).await?.unwrap_or_default();
        Ok(rpc::ExchangeReply { data: exchange::answer(&combined, seat.worker as usize)? })
    }

    async fn on_summarize(&self, request: rpc::SummarizeRequest) -> Result<rpc::SummarizeReply> {
        let entry = self.catalog.find(&request.table)?;
        compute(&self.catalog.executor, usize::MAX, move || upkeep::summarize(&entry)).await
    }

    async fn on_save(&self, request: rpc::SaveRequest) -> Result<rpc::SaveReply> {
        self.jobs.find(request.caller.unwrap_or_default())?;
        let entries = request.tables.iter().map(|name| self.catalog.find(name));
        let (entries, storage) = (entries.collect::<Result<Vec<_>>>()?, self.storage.clone());
        let save = move |executor: &_| storage::save(&storage, &entries, &request, executor);
        self.unless_closed(storage::apart(self.catalog.executor.threads(), save)).await
    }

    async fn on_publish(&self, request: rpc::PublishRequest) -> Result<rpc::PublishReply> {
        self.jobs.find(request.caller.unwrap_or_default())?;
        let (entries, storage) = (self.catalog.entries(), self.storage.clone());
        compute(&self.catalog.executor, usize::MAX, move || {
            storage::publish(&storage, &entries, &request)
        })
        .await?;
        Ok(rpc::PublishReply {})
    }

    async fn on_load(&self, request: rpc::LoadRequest) -> Result<rpc::LoadReply> {
        let job = self.jobs.find(request.caller.unwrap_or_default())?.lease.clone();
        let entry = self.catalog.find(request.table.as_ref().map_or("", |table| &table.name))?;
        self.unless_closed(entry.take(Some(&job))).await?;
        let storage = self.storage.clone();
        let load = move |executor: &_| storage::load(&storage, (&entry, &job), request, executor);
        self.unless_closed(storage::apart(self.catalog.executor.threads(), load)).await?;
        Ok(rpc::LoadReply {})
    }

    async fn on_terminate(&self, _: rpc::TerminateRequest) -> Result<rpc::TerminateReply> {
        tracing::info!("a client asked the server to stop");
        self.close();
        Ok(rpc::TerminateReply {})
    }
}
