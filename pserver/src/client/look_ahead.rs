//! Telling shards which rows will be read soon.

use std::sync::Arc;

use rowferry_serialization::Envelope;
use rowferry_tensor::DType;

use super::handle::Client;
use super::selection::Selection;
use crate::proto::LookAheadRequest;

/// With more under way to a shard, its disk is behind anyway.
pub(super) const LOOK_AHEADS_PER_SHARD: usize = 64;

impl Client {
    /// It is only a hint, so it waits for nothing, takes no turn and never fails.
    pub fn look_ahead(&self, table: &str, selection: &Selection) {
        for (shard, link) in self.session.links.iter().enumerate() {
            let mut rows = selection.of_shard(link.position.shard);
            rows.end = rows.end.min(rows.start + link.part_bytes() / size_of::<u64>());
            let ids = Envelope::dense(table, DType::I64, &[rows.len()], selection.id_bytes(&rows));
            let permit = Arc::clone(&self.look_aheads).try_acquire_owned();
            let (Ok(ids), Ok(permit), false) = (ids, permit, rows.is_empty()) else { continue };
            let session = self.session.clone();
            self.runtime.spawn(async move {
                let request = LookAheadRequest { ids: Some(ids) };
                session.links[shard].call_once(&request, session.settings.timeout).await;
                drop(permit);
            });
        }
    }
}
