//! Having all shards save or load their tables.

use super::handle::Client;
use super::pending::PendingCall;
use crate::proto::{LoadRequest, PublishRequest, RowFile, SaveRequest};

impl Client {
    /// The files that the shards wrote, or `None` if one cannot write only what changed since `base`.
    pub fn save(&self, request: SaveRequest) -> PendingCall<Option<Vec<RowFile>>> {
        self.enqueue("a save", |session| async move {
            let request = SaveRequest { caller: session.settings.caller, ..request };
            let replies = session.broadcast(&request).await?;
            let is_done = replies.iter().all(|reply| !reply.needs_full);
            Ok(is_done.then(|| replies.into_iter().flat_map(|reply| reply.files).collect()))
        })
    }

    /// Tells every shard that the files saved for `checkpoint` are now part of a whole one in `folder`.
    pub fn publish(&self, checkpoint: u64, folder: String) -> PendingCall<()> {
        self.enqueue("a save", |session| async move {
            let request = PublishRequest { caller: session.settings.caller, checkpoint, folder };
            session.broadcast(&request).await.map(drop)
        })
    }

    /// Has every shard check its share of a saved table, or load it.
    pub fn load(&self, request: LoadRequest) -> PendingCall<()> {
        self.enqueue("a load", |session| async move {
            let request = LoadRequest { caller: session.settings.caller, ..request };
            session.broadcast(&request).await.map(drop)
        })
    }
}
