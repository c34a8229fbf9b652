//! A shard: its tables, the jobs that use them, and the answer to each call.
//!
//! A worker calls the shard in its own process through the same methods as gRPC does.

mod catalog;
mod exchange;
mod jobs;
mod meeting;
mod requests;
mod step;

use std::sync::Arc;

use catalog::Catalog;
use exchange::Offer;
use jobs::Jobs;
use requests::{Delivery, Read};
use rowferry_serialization::Envelope;
use tokio::sync::watch;
use tonic::{Request, Response, Status};

use crate::proto::parameter_server_server::ParameterServer;
use crate::proto::{
    DeclareReply, DeclareRequest, ExchangeReply, ExchangeRequest, JoinReply, JoinRequest,
    PrefetchReply, PrefetchRequest, Seat, SendReply, SendRequest, SummarizeReply, SummarizeRequest,
};

/// Work on fewer values than this takes less time than handing it to another thread.
const INLINE_VALUES: usize = 1 << 15;

/// One shard of every table.
#[derive(Default)]
pub struct Shard {
    catalog: Catalog,
    jobs: Jobs,
    is_closed: watch::Sender<bool>,
}

impl Shard {
    /// An empty shard. It learns its position from the first job that joins.
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    /// Ends every parked call with an error, now and from here on.
    pub fn close(&self) {
        self.is_closed.send_replace(true);
    }

    pub(crate) async fn closed(&self) {
        // The sender lives in `self`, so this wait cannot fail.
        let _ = self.is_closed.subscribe().wait_for(|is_closed| *is_closed).await;
    }

    async fn unless_closed<T>(
        &self,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        tokio::select! {
            biased;
            result = call => result,
            () = self.closed() => Err(Status::aborted("the server is shutting down")),
        }
    }
}

/// Runs `work` to its end even if the call is cancelled, and off the I/O thread if it is long.
async fn compute<T: Send + 'static>(
    values: usize,
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    if values < INLINE_VALUES {
        return work();
    }
    tokio::task::spawn_blocking(work).await.map_err(|error| Status::internal(error.to_string()))?
}

async fn read(reads: Vec<Read>) -> Result<Vec<Envelope>, Status> {
    let values = reads.iter().map(Read::values).sum();
    compute(values, move || reads.iter().map(Read::answer).collect()).await
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl ParameterServer for Shard {
    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinReply> {
        let request = request.into_inner();
        self.catalog.take_position(request.position.unwrap_or_default())?;
        self.jobs.join(&request)?;
        Ok(Response::new(JoinReply {}))
    }

    async fn declare(&self, request: Request<DeclareRequest>) -> Reply<DeclareReply> {
        self.catalog.declare(request.into_inner().table.unwrap_or_default())?;
        Ok(Response::new(DeclareReply {}))
    }

    async fn prefetch(&self, request: Request<PrefetchRequest>) -> Reply<PrefetchReply> {
        let request = request.into_inner();
        let job = request.caller.map(|caller| self.jobs.find(caller)).transpose()?;
        let reads = Read::check_all(&self.catalog, &request.lookups)?;
        for version in &request.after {
            let job =
                job.as_ref().ok_or_else(|| Status::invalid_argument("`after` needs `caller`"))?;
            self.unless_closed(job.optimizers.get(&version.optimizer)?.reached(version.round))
                .await?;
        }
        Ok(Response::new(PrefetchReply { rows: read(reads).await? }))
    }

    async fn send(&self, request: Request<SendRequest>) -> Reply<SendReply> {
        let request = request.into_inner();
        let seat = request.seat.clone().unwrap_or_default();
        let meeting =
            self.jobs.find(seat.caller.unwrap_or_default())?.optimizers.get(&seat.optimizer)?;
        let reads = Read::check_all(&self.catalog, &request.lookups)?;
        let delivery = Delivery::check(&self.catalog, request)?;
        if !seat.is_last && !reads.is_empty() {
            return Err(Status::invalid_argument("only the last part of a send may have lookups"));
        }
        self.unless_closed(meeting.attend(&seat, delivery, step::apply)).await?;
        Ok(Response::new(SendReply { rows: read(reads).await? }))
    }

    async fn exchange(&self, request: Request<ExchangeRequest>) -> Reply<ExchangeReply> {
        let request = request.into_inner();
        let seat = Seat { part: 0, is_last: true, ..request.seat.clone().unwrap_or_default() };
        let lane = self.jobs.find(seat.caller.unwrap_or_default())?.lanes.get(&seat.optimizer)?;
        let attendance = lane.attend(&seat, Offer::check(request)?, exchange::combine);
        let combined = self.unless_closed(attendance).await?.unwrap_or_default();
        Ok(Response::new(ExchangeReply {
            data: exchange::answer(&combined, seat.worker as usize)?,
        }))
    }

    async fn summarize(&self, request: Request<SummarizeRequest>) -> Reply<SummarizeReply> {
        let entry = self.catalog.find(&request.into_inner().table)?;
        let summarize = move || {
            let table = entry.table.read();
            let (rows, digest) = (table.rows() as u64, table.digest());
            Ok(SummarizeReply {
                rows,
                digest_low: digest as u64,
                digest_high: (digest >> 64) as u64,
            })
        };
        compute(usize::MAX, summarize).await.map(Response::new)
    }
}
