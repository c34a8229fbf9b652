//! A client for the one worker that saves what is left of a job with replicas.

use futures_util::future::try_join_all;
use tonic::Code;

use super::handle::Client;
use super::settings::{Address, Replication, Settings};
use crate::proto::{CommitRequest, Seat};
use crate::transport::ClientError;

impl Client {
    /// A client of the same job that needs no coordinator. It returns once the shards have the last
    /// step that this worker has committed. No shard can have a later one.
    pub fn successor(&self) -> Result<Self, ClientError> {
        let settings = self.session.settings.clone();
        let lacking = || ClientError::new(Code::InvalidArgument, "the job has no replicas");
        let Replication { arbiter, patience } = settings.replication.clone().ok_or_else(lacking)?;
        let failovers = self.session.links.iter().filter_map(|link| link.failover());
        let addresses: Vec<String> = failovers.map(|it| it.replicas.addresses[0].clone()).collect();
        let replication =
            Some(Replication { arbiter: arbiter.successor(addresses.clone()), patience });
        let addresses = addresses.into_iter().map(Address::Remote).collect();
        let successor = Self::new(addresses, Settings { replication, ..settings }, &self.runtime)?;
        successor.keep_lease(|| true);

        let workers = 0..settings.workers as u32;
        let in_each_seat = |commit: &CommitRequest| {
            let (commit, seat) = (commit.clone(), commit.seat.clone().unwrap_or_default());
            workers.clone().map(move |worker| CommitRequest {
                seat: Some(Seat { worker, ..seat.clone() }),
                ..commit.clone()
            })
        };
        let commits: Vec<_> =
            self.session.unconfirmed.lock().values().flat_map(in_each_seat).collect();
        let commit = successor.enqueue("a row update", |session| async move {
            let calls: Vec<_> = commits.iter().map(|commit| session.broadcast(commit)).collect();
            try_join_all(calls).await.map(drop)
        });
        commit.wait().map(|()| successor)
    }
}
