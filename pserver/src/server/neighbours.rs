//! Answers the calls that come through shared memory.

use std::io;
use std::sync::Arc;

use prost::Message;
use rowferry_serialization::Rope;
use rowferry_shm::Rings;
use tokio::runtime::Handle;
use tonic::Status;

use crate::client::{Client, Relay, RelayRequest};
use crate::shard::{Shard, answer_neighbour};
use crate::transport::Neighbours;
use crate::transport::outbox::{Request, encode, garbled};

#[derive(Clone)]
struct Service {
    shard: Option<Arc<Shard>>,
    relay: Option<Arc<Relay>>,
}

impl Service {
    async fn answer(&self, method: &str, body: Rope) -> Result<Rope, Status> {
        match (&self.shard, &self.relay) {
            (_, Some(relay)) if method == RelayRequest::METHOD => {
                let request = RelayRequest::decode(body).map_err(garbled)?;
                Ok(encode(&relay.share(request).await?))
            }
            (Some(shard), _) => answer_neighbour(shard, method, body).await,
            (None, _) => Err(Status::unimplemented("this process holds no shard")),
        }
    }
}

/// Carries this process's calls to its `neighbours`, and answers theirs, until `runtime` ends. They
/// may call its `shard`, and have its `client` relay their calls to other hosts.
pub fn serve_neighbours(
    neighbours: Arc<Neighbours>,
    rings: Rings,
    shard: Option<Arc<Shard>>,
    client: Option<&Client>,
    runtime: &Handle,
) -> io::Result<()> {
    let _context = runtime.enter();
    if let Some(shard) = &shard {
        shard.neighbours.get_or_init(|| neighbours.clone());
    }
    let service = Service { shard, relay: client.map(Client::relay) };
    let outbox = neighbours.outbox.clone();
    let answer = move |Request { from, method, body }| {
        let service = service.clone();
        let outbox = outbox.clone();
        tokio::spawn(async move { outbox.reply(from, service.answer(&method, body).await) });
    };
    runtime.spawn(neighbours.carry(rings, answer)?);
    Ok(())
}
