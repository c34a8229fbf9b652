//! Delivering one round's gradients to one shard.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use rowferry_serialization::{Envelope, bytes_of};
use rowferry_tensor::DType;
use tonic::Code;

use super::link::Link;
use super::lookup::{Answers, Lookup, Query, ask};
use super::parts::{Piece, pack};
use super::{CALLS_IN_FLIGHT, ClientError, Selection};
use crate::proto::{self, PrefetchRequest, Seat, SendRequest, Update};

/// One gradient row for each distinct id of a selection.
pub struct Gradient {
    table: Arc<proto::Table>,
    optimizer: proto::Optimizer,
    selection: Arc<Selection>,
    values: Bytes,
}

impl Gradient {
    /// # Panics
    /// If `values` is not one row for each distinct id.
    pub fn new(
        table: Arc<proto::Table>,
        optimizer: proto::Optimizer,
        selection: Arc<Selection>,
        values: Vec<f32>,
    ) -> Self {
        assert_eq!(values.len(), selection.ids().len() * table.width as usize);
        Self { table, optimizer, selection, values: bytes_of(values) }
    }

    fn row_bytes(&self) -> usize {
        self.table.width as usize * size_of::<f32>()
    }
}

/// All that one worker gives to one round.
pub struct Contribution {
    /// The optimizer whose round this is.
    pub optimizer: String,
    /// The worker's weight in the mean.
    pub weight: f64,
    /// May be empty: the send still counts as this worker's batch barrier.
    pub gradients: Vec<Gradient>,
}

impl Contribution {
    fn update(&self, Piece { item, rows }: &Piece, link: &Link) -> Result<Update, ClientError> {
        let gradient = &self.gradients[*item];
        let Gradient { table, selection, values, .. } = gradient;
        let values =
            values.slice(rows.start * gradient.row_bytes()..rows.end * gradient.row_bytes());
        let width = table.width as usize;
        let rows = Envelope::rows(&table.name, DType::F32, width, selection.id_bytes(rows), values)
            .map_err(|error| link.error(Code::Internal, error))?;
        Ok(Update { gradient: Some(rows), optimizer: Some(gradient.optimizer) })
    }

    /// Sends this shard's share, and returns its rows for `lookups` as they are after the round.
    pub(super) async fn deliver(
        &self,
        (shard, link): (usize, &Link),
        seat: &Seat,
        lookups: &[Lookup],
        prefetch: &PrefetchRequest,
    ) -> Result<Answers, ClientError> {
        let sizes = |g: &Gradient| (g.selection.of_shard(shard), g.row_bytes() + size_of::<u64>());
        let parts = pack(self.gradients.iter().map(sizes), link.part_bytes());
        let last = parts.len() - 1;
        let request = |part: usize, lookups| -> Result<SendRequest, ClientError> {
            let updates = parts[part].iter().map(|piece| self.update(piece, link));
            Ok(SendRequest {
                seat: Some(Seat { part: part as u32, is_last: part == last, ..seat.clone() }),
                weight: self.weight,
                updates: updates.collect::<Result<_, _>>()?,
                lookups,
            })
        };
        let request = &request;
        stream::iter(0..last)
            .map(|part| async move { link.send(request(part, Vec::new())?).await.map(drop) })
            .buffer_unordered(CALLS_IN_FLIGHT)
            .try_collect::<()>()
            .await?;

        let queries = Query::all(lookups, shard, link);
        let Some((riding, later)) = queries.split_first() else {
            return link.send(request(last, Vec::new())?).await.map(|_| Answers::new());
        };
        let reply = link.send(request(last, riding.ids(link)?)?).await?;
        let mut answers = riding.accept(reply.rows, link)?;
        answers.extend(ask(link, prefetch, later).await?);
        Ok(answers)
    }
}
