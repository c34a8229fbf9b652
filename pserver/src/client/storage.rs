//! Having all shards save or load their tables.

use super::{Client, PendingCall};
use crate::proto::{LoadRequest, PublishRequest, RowFile, SaveRequest};

impl Client {
    /// The files that the shards wrote, or `None` if one cannot write only what changed since `base`.
    pub fn save(&self, request: SaveRequest) -> PendingCall<Option<Vec<RowFile>>> {
        self.enqueue("a save", |session| async move {
            let replies = session
                .ask_all(&SaveRequest { caller: session.settings.caller, ..request })
                .await?;
            let is_done = replies.iter().all(|reply| !reply.needs_full);
            Ok(is_done.then(|| replies.into_iter().flat_map(|reply| reply.files).collect()))
        })
    }

    /// Tells every shard that the files saved for `checkpoint` are now part of a whole one in `folder`.
    pub fn publish(&self, checkpoint: u64, folder: String) -> PendingCall<()> {
        self.enqueue("a save", |session| async move {
            let request = PublishRequest { caller: session.settings.caller, checkpoint, folder };
            session.ask_all(&request).await.map(drop)
        })
    }

    /// Has every shard check its share of a saved table, or load it.
    pub fn load(&self, request: LoadRequest) -> PendingCall<()> {
        self.enqueue("a load", |session| async move {
            session
                .ask_all(&LoadRequest { caller: session.settings.caller, ..request })
                .await
                .map(drop)
        })
    }
}
