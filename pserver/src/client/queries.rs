//! Calls that read a table's optimizer state, or have the shards compute with all of its rows.

use std::sync::Arc;

use rowferry_kernels::gather;
use rowferry_serialization::{Envelope, Shared};
use rowferry_table::{Match, Norms};
use rowferry_tensor::DType;
use tonic::Code;

use super::handle::Client;
use super::pending::PendingCall;
use super::selection::Selection;
use super::tables::messages;
use crate::limits;
use crate::proto::{self, GetStateRequest, MeasureRequest, TopKRequest};
use crate::transport::ClientError;

/// The values of the queries in one call.
const QUERY_VALUES: usize = 1 << 20;

impl Client {
    /// The optimizer's state for each id of a selection's batch, and the table's step count.
    pub fn get_state(
        &self,
        table: Arc<proto::Table>,
        selection: Selection,
    ) -> PendingCall<(Vec<f32>, u64)> {
        let width = table.state_width();
        self.enqueue("a read of optimizer state", move |session| async move {
            let calls = session.on_all_shards(|link| async {
                let (mut state, mut steps) = (Vec::new(), 0);
                for rows in messages(&selection, width * size_of::<f32>() + size_of::<u64>(), link)
                {
                    let ids = selection.id_bytes(&rows);
                    let ids = Envelope::dense(&table.name, DType::I64, &[rows.len()], ids)?;
                    let reply = link.call(GetStateRequest { ids: Some(ids) }).await?;
                    state.extend_from_slice(&reply.state.unwrap_or_default().values::<f32>()?);
                    steps = reply.steps;
                }
                Ok((state, steps))
            });
            let (parts, steps): (Vec<_>, Vec<_>) = calls.await?.into_iter().unzip();
            let distinct = parts.concat();
            if distinct.len() != selection.ids().len() * width {
                return Err(ClientError::new(
                    Code::Internal,
                    "a shard sent the state of other rows",
                ));
            }
            let mut state = vec![0.0; selection.index().len() * width];
            gather(&distinct, width, width, selection.index(), &mut state);
            Ok((state, steps.into_iter().max().unwrap_or(0)))
        })
    }

    /// The norms of a table's weights.
    pub fn measure(&self, table: &str) -> PendingCall<Norms> {
        let request = MeasureRequest { table: table.to_owned() };
        self.enqueue("a norm of a table", |session| async move {
            let mut sums = Norms::default();
            for reply in session.on_all_shards(|link| link.call(request.clone())).await? {
                reply.norms.unwrap_or_default().add_to(&mut sums);
            }
            Ok(sums)
        })
    }

    /// The `count` best rows for each query. There must be 1 to [`limits::MATCHES`] of them.
    pub fn top_k(
        &self,
        table: Arc<proto::Table>,
        queries: Vec<f32>,
        count: usize,
        is_cosine: bool,
    ) -> PendingCall<Vec<Vec<Match>>> {
        let width = table.width as usize;
        let mut found = vec![Vec::new(); queries.len() / width];
        let queries = Shared::from(queries);
        let per_call = (limits::MATCHES / count).min(QUERY_VALUES / width);
        self.enqueue("a search for the best rows", move |session| async move {
            for (first, found) in (0..).step_by(per_call).zip(found.chunks_mut(per_call)) {
                let values = queries.bytes(first * width..(first + found.len()) * width);
                let queries =
                    Envelope::dense(&table.name, DType::F32, &[found.len(), width], values)?;
                let request =
                    TopKRequest { queries: Some(queries), count: count as u32, is_cosine };
                for reply in session.on_all_shards(|link| link.call(request.clone())).await? {
                    let each = reply.ids.len() / found.len();
                    let mut matches = reply
                        .ids
                        .into_iter()
                        .zip(reply.scores)
                        .map(|(id, score)| Match { id, score });
                    for best in found.iter_mut() {
                        best.extend(matches.by_ref().take(each));
                        Match::keep_best(best, count);
                    }
                }
            }
            Ok(found)
        })
    }
}
