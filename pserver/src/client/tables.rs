//! Calls outside any round: they edit, scan, save and load tables.

use std::ops::Range;
use std::sync::Arc;

use rowferry_serialization::{Envelope, Shared};
use rowferry_tensor::DType;

use super::handle::Client;
use super::link::Link;
use super::parts::pack;
use super::pending::PendingCall;
use super::selection::Selection;
use super::settings::Settings;
use crate::proto::{
    self, ContainsRequest, DeleteRequest, DropTableRequest, LoadRequest, PublishRequest, RowFile,
    SaveRequest, ScanRequest, SetRequest, StashRequest, SummarizeRequest,
};

/// A table's size and hash over all shards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub rows: u64,
    /// A hash of the ids and weights that does not depend on the sharding.
    pub digest: u128,
}

/// How far a scan has come. The default is its start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    shard: usize,
    within: u64,
}

/// Some rows of a scan.
pub struct Page {
    pub ids: Shared<u64>,
    pub values: Shared<f32>,
    /// Absent after the last page.
    pub next: Option<Cursor>,
}

/// The rows of a selection that each message to one shard gets. There is at least one message.
pub(super) fn messages(selection: &Selection, row_bytes: usize, link: &Link) -> Vec<Range<usize>> {
    let rows = (selection.of_shard(link.position.shard), row_bytes);
    let parts = pack([rows].into_iter(), link.part_bytes());
    parts.into_iter().flatten().map(|piece| piece.rows).collect()
}

impl Client {
    /// Removes one of this job's tables, at once or when all workers have `released` it.
    pub fn drop_own_table(&self, table: &str, is_released: bool) -> PendingCall<()> {
        let Settings { caller, worker, .. } = self.session.settings;
        let released_by = is_released.then_some(worker as u32);
        let request =
            DropTableRequest { table: table.to_owned(), only_check: false, caller, released_by };
        self.enqueue("a drop of a table", |session| async move {
            session.broadcast(&request).await.map(drop)
        })
    }

    /// Like `set`, but the optimizer's state stays.
    pub fn set_weights(
        &self,
        table: Arc<proto::Table>,
        selection: Selection,
        values: Vec<f32>,
    ) -> PendingCall<()> {
        self.assign(
            table,
            selection,
            values,
            SetRequest { keeps_state: true, ..SetRequest::default() },
        )
    }

    /// Overwrites the rows of a selection's distinct ids with `values`.
    pub fn set(
        &self,
        table: Arc<proto::Table>,
        selection: Selection,
        values: Vec<f32>,
        is_initial: bool,
    ) -> PendingCall<()> {
        self.assign(table, selection, values, SetRequest { is_initial, ..SetRequest::default() })
    }

    /// Overwrites the optimizer's state of a selection's distinct ids, and the table's step count.
    pub fn set_state(
        &self,
        table: Arc<proto::Table>,
        selection: Selection,
        state: Vec<f32>,
        steps: u64,
    ) -> PendingCall<()> {
        let request = SetRequest { is_state: true, steps: Some(steps), ..SetRequest::default() };
        self.assign(table, selection, state, request)
    }

    /// Sends every shard `request` with its part of the values, also if that is none.
    fn assign(
        &self,
        table: Arc<proto::Table>,
        selection: Selection,
        values: Vec<f32>,
        request: SetRequest,
    ) -> PendingCall<()> {
        let width = if request.is_state { table.state_width() } else { table.width as usize };
        let row_bytes = width * size_of::<f32>() + size_of::<u64>();
        let values = Shared::from(values);
        let request = SetRequest { caller: self.session.settings.caller, ..request };
        self.enqueue("a set of rows", |session| async move {
            let calls = session.on_all_shards(|link| async {
                for rows in messages(&selection, row_bytes, link) {
                    let values = values.bytes(rows.start * width..rows.end * width);
                    let ids = selection.id_bytes(&rows);
                    let rows = Envelope::rows(&table.name, DType::F32, width, ids, values)?;
                    link.call(SetRequest { rows: Some(rows), ..request.clone() }).await?;
                }
                Ok(())
            });
            calls.await.map(drop)
        })
    }

    /// Removes the rows of a selection's ids.
    pub fn delete(&self, table: Arc<proto::Table>, selection: Selection) -> PendingCall<()> {
        self.enqueue("a delete of rows", |session| async move {
            let caller = session.settings.caller;
            let calls = session.on_all_shards(|link| async {
                for rows in messages(&selection, size_of::<u64>(), link) {
                    let ids = selection.id_bytes(&rows);
                    let ids = Envelope::dense(&table.name, DType::I64, &[rows.len()], ids)?;
                    link.call(DeleteRequest { ids: Some(ids), caller }).await?;
                }
                Ok(())
            });
            calls.await.map(drop)
        })
    }

    /// For each id of a selection's batch, whether it has a row.
    pub fn contains(
        &self,
        table: Arc<proto::Table>,
        selection: Selection,
    ) -> PendingCall<Vec<bool>> {
        self.enqueue("a search for rows", |session| async move {
            let calls = session.on_all_shards(|link| async {
                let mut has_row = Vec::new();
                for rows in messages(&selection, size_of::<u64>(), link) {
                    let ids = selection.id_bytes(&rows);
                    let ids = Envelope::dense(&table.name, DType::I64, &[rows.len()], ids)?;
                    has_row.extend(link.call(ContainsRequest { ids: Some(ids) }).await?.has_row);
                }
                Ok(has_row)
            });
            let has_row = calls.await?.concat();
            Ok(selection
                .index()
                .iter()
                .map(|&at| has_row.get(at as usize) == Some(&true))
                .collect())
        })
    }

    /// Reads the page of a table's rows at `cursor`.
    pub fn scan(&self, table: &str, Cursor { shard, within }: Cursor) -> PendingCall<Page> {
        let request = ScanRequest { table: table.to_owned(), cursor: within };
        self.enqueue("a scan", |session| async move {
            let reply = session.links[shard].call(request).await?;
            let next =
                Cursor { shard: shard + usize::from(reply.cursor == 0), within: reply.cursor };
            let next = (next.shard < session.links.len()).then_some(next);
            let rows = reply.rows.unwrap_or_default();
            Ok(Page { ids: rows.ids()?, values: rows.values()?, next })
        })
    }

    /// Counts and hashes a table's rows.
    pub fn summarize(&self, table: &str) -> PendingCall<Summary> {
        let request = SummarizeRequest { table: table.to_owned() };
        self.enqueue("a summary", |session| async move {
            let shards = session.on_all_shards(|link| link.call(request.clone())).await?;
            Ok(shards.iter().fold(Summary::default(), |sum, shard| {
                let digest = u128::from(shard.digest_high) << 64 | u128::from(shard.digest_low);
                Summary { rows: sum.rows + shard.rows, digest: sum.digest.wrapping_add(digest) }
            }))
        })
    }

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
            let request = PublishRequest {
                caller: session.settings.caller,
                checkpoint,
                folder,
                saved: Vec::new(),
            };
            session.broadcast(&request).await.map(drop)
        })
    }

    /// Has every shard copy its part of a table to scratch, or put that copy back.
    pub fn stash(&self, request: StashRequest) -> PendingCall<()> {
        self.enqueue("a stash", |session| async move {
            let request = StashRequest { caller: session.settings.caller, ..request };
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
