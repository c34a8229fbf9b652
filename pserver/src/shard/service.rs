//! The answer to each call of the protocol.

use prost::Message;
use rowferry_serialization::Envelope;
use rowferry_timeline::Track;
use tonic::Status;
use tonic::body::Body;

use super::exchange::{self, Offer};
use super::requests::{self, Assignment, Delivery, Read};
use super::step::{self, Held};
use super::{Shard, compute, storage, upkeep};
use crate::proto::{self as rpc, Lookup, Seat};
use crate::unary;

type Result<T> = std::result::Result<T, Status>;

pub(crate) const SERVICE: &str = "rowferry.v1.ParameterServer";

/// A request of the protocol.
pub trait Call: Message + Default + Clone {
    /// What answers it.
    type Reply: Message + Default;
    /// The name of its method.
    const METHOD: &str;

    /// Has `shard` answer. Every call is timed, and every refusal is logged.
    fn answer(self, shard: &Shard) -> impl Future<Output = Result<Self::Reply>> + Send;
}

macro_rules! methods {
    ($($method:ident($request:ident) -> $reply:ident = $handler:ident;)*) => {
        $(impl Call for rpc::$request {
            type Reply = rpc::$reply;
            const METHOD: &str = stringify!($method);

            async fn answer(self, shard: &Shard) -> Result<rpc::$reply> {
                let start = std::time::Instant::now();
                let reply = shard.$handler(self).await;
                rowferry_timeline::since(start, Track::Answers, Self::METHOD);
                shard.calls.record(Self::METHOD, start.elapsed(), reply.as_ref().err());
                reply
            }
        })*

        /// Answers a call that came over the network.
        pub(crate) async fn answer_body(shard: &Shard, method: &str, body: Body) -> Result<Body> {
            match method {
                $(stringify!($method) => {
                    let request: rpc::$request = unary::receive(body).await?;
                    Ok(unary::reply_body(&request.answer(shard).await?))
                })*
                _ => Err(Status::unimplemented("the service has no such method")),
            }
        }
    };
}

methods! {
    Join(JoinRequest) -> JoinReply = on_join;
    Leave(LeaveRequest) -> LeaveReply = on_leave;
    Describe(DescribeRequest) -> DescribeReply = on_describe;
    Declare(DeclareRequest) -> DeclareReply = on_declare;
    Prefetch(PrefetchRequest) -> PrefetchReply = on_prefetch;
    Send(SendRequest) -> SendReply = on_send;
    Commit(CommitRequest) -> CommitReply = on_commit;
    Set(SetRequest) -> SetReply = on_set;
    Delete(DeleteRequest) -> DeleteReply = on_delete;
    Scan(ScanRequest) -> ScanReply = on_scan;
    Exchange(ExchangeRequest) -> ExchangeReply = on_exchange;
    Summarize(SummarizeRequest) -> SummarizeReply = on_summarize;
    Save(SaveRequest) -> SaveReply = on_save;
    Load(LoadRequest) -> LoadReply = on_load;
    Terminate(TerminateRequest) -> TerminateReply = on_terminate;
}

async fn read(reads: Vec<Read>) -> Result<Vec<Envelope>> {
    let values = reads.iter().map(Read::values).sum();
    compute(values, move || reads.iter().map(Read::answer).collect()).await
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
        self.jobs.leave(request.caller.unwrap_or_default());
        Ok(rpc::LeaveReply {})
    }

    async fn on_describe(&self, _: rpc::DescribeRequest) -> Result<rpc::DescribeReply> {
        let tables =
            self.catalog.entries().iter().map(|entry| entry.spec.declared.clone()).collect();
        Ok(rpc::DescribeReply { position: self.catalog.position(), tables })
    }

    async fn on_declare(&self, request: rpc::DeclareRequest) -> Result<rpc::DeclareReply> {
        let entry = self.catalog.declare(request.table.unwrap_or_default())?;
        let steps = entry.table.read().steps();
        Ok(rpc::DeclareReply { may_refuse: entry.may_refuse, steps })
    }

    async fn on_prefetch(&self, request: rpc::PrefetchRequest) -> Result<rpc::PrefetchReply> {
        let job = request.caller.map(|caller| self.jobs.find(caller)).transpose()?;
        let reads = Read::check_all(&self.catalog, &request.lookups)?;
        for version in &request.after {
            let job =
                job.as_ref().ok_or_else(|| Status::invalid_argument("`after` needs `caller`"))?;
            self.unless_closed(job.optimizers.get(&version.optimizer)?.reached(version.round))
                .await?;
        }
        Ok(rpc::PrefetchReply { rows: read(reads).await? })
    }

    async fn on_send(&self, mut request: rpc::SendRequest) -> Result<rpc::SendReply> {
        let (seat, lookups) =
            (request.seat.take().unwrap_or_default(), std::mem::take(&mut request.lookups));
        if !seat.is_last && !lookups.is_empty() {
            return Err(Status::invalid_argument("only the last part of a send may have lookups"));
        }
        let (held, rows) =
            self.take_part(&seat, || Delivery::check(&self.catalog, request), &lookups).await?;
        let squared_norms =
            held.as_ref().map(|staged| staged.squared_norms.clone()).unwrap_or_default();
        let refusal = held.and_then(|staged| staged.refusal.clone()).unwrap_or_default();
        Ok(rpc::SendReply { rows, squared_norms, refusal })
    }

    async fn on_commit(&self, request: rpc::CommitRequest) -> Result<rpc::CommitReply> {
        let (seat, decision) = (only_part(request.seat), || Delivery::decision(request.scale));
        Ok(rpc::CommitReply { rows: self.take_part(&seat, decision, &request.lookups).await?.1 })
    }

    /// Checks all of a worker's request before any of it counts, then waits for the round to end.
    async fn take_part(
        &self,
        seat: &Seat,
        check: impl FnOnce() -> Result<Delivery>,
        lookups: &[Lookup],
    ) -> Result<(Held, Vec<Envelope>)> {
        let meeting =
            self.jobs.find(seat.caller.unwrap_or_default())?.optimizers.get(&seat.optimizer)?;
        let (delivery, reads) = (check()?, Read::check_all(&self.catalog, lookups)?);
        let (partitions, crew) = (self.catalog.partitions(), self.catalog.crew.clone());
        let close =
            move |held: Option<Held>, sends| step::close(partitions, &crew, held.flatten(), sends);
        let held = self.unless_closed(meeting.attend(seat, delivery, close)).await?;
        Ok((held.flatten(), read(reads).await?))
    }

    async fn on_set(&self, request: rpc::SetRequest) -> Result<rpc::SetReply> {
        let assignment = Assignment::check(&self.catalog, request)?;
        compute(assignment.values.len(), move || upkeep::set(&assignment)).await?;
        Ok(rpc::SetReply {})
    }

    async fn on_delete(&self, request: rpc::DeleteRequest) -> Result<rpc::DeleteReply> {
        let (entry, ids) = requests::check_ids(&self.catalog, &request.ids.unwrap_or_default())?;
        compute(usize::MAX, move || {
            upkeep::delete(&entry, bytemuck::cast_slice(&ids));
            Ok(rpc::DeleteReply {})
        })
        .await
    }

    async fn on_scan(&self, request: rpc::ScanRequest) -> Result<rpc::ScanReply> {
        let entry = self.catalog.find(&request.table)?;
        compute(usize::MAX, move || upkeep::scan(&entry, request.cursor)).await
    }

    async fn on_exchange(&self, mut request: rpc::ExchangeRequest) -> Result<rpc::ExchangeReply> {
        let seat = only_part(request.seat.take());
        let lane = self.jobs.find(seat.caller.unwrap_or_default())?.lanes.get(&seat.optimizer)?;
        let attendance =
            lane.attend(&seat, Offer::check(request)?, |_, offers| exchange::combine(offers));
        let combined = self.unless_closed(attendance).await?.unwrap_or_default();
        Ok(rpc::ExchangeReply { data: exchange::answer(&combined, seat.worker as usize)? })
    }

    async fn on_summarize(&self, request: rpc::SummarizeRequest) -> Result<rpc::SummarizeReply> {
        let entry = self.catalog.find(&request.table)?;
        compute(usize::MAX, move || Ok(upkeep::summarize(&entry))).await
    }

    async fn on_save(&self, request: rpc::SaveRequest) -> Result<rpc::SaveReply> {
        self.jobs.find(request.caller.unwrap_or_default())?;
        let entries = request.tables.iter().map(|name| self.catalog.find(name));
        let (entries, storage) = (entries.collect::<Result<Vec<_>>>()?, self.storage.clone());
        let save = move |crew: &_| storage::save(&storage, &entries, &request, crew);
        self.unless_closed(storage::apart(self.catalog.crew.threads(), save)).await
    }

    async fn on_load(&self, request: rpc::LoadRequest) -> Result<rpc::LoadReply> {
        self.jobs.find(request.caller.unwrap_or_default())?;
        let entry = self.catalog.find(request.table.as_ref().map_or("", |table| &table.name))?;
        let (storage, partitions) = (self.storage.clone(), self.catalog.partitions());
        let load = move |crew: &_| storage::load(&storage, &entry, partitions, request, crew);
        self.unless_closed(storage::apart(self.catalog.crew.threads(), load))
            .await
            .map(|()| rpc::LoadReply {})
    }

    async fn on_terminate(&self, _: rpc::TerminateRequest) -> Result<rpc::TerminateReply> {
        tracing::info!("a client asked the server to stop");
        self.close();
        Ok(rpc::TerminateReply {})
    }
}
