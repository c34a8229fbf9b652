//! Sending one round's gradients to one shard.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use rowferry_kernels::Adjustment;
use rowferry_serialization::{Envelope, Shared};
use tonic::Code;

use super::link::{CALLS_IN_FLIGHT, Link};
use super::parts::{Piece, pack};
use super::selection::Selection;
use crate::proto::{self, Precision, Seat, SendRequest, Update};
use crate::transport::ClientError;

/// One gradient row for each distinct id of a selection.
pub struct Gradient {
    table: Arc<proto::Table>,
    optimizer: proto::Optimizer,
    selection: Arc<Selection>,
    precision: Precision,
    values: Bytes,
    adjustment: Adjustment,
}

impl Gradient {
    /// # Panics
    /// If `values` is not one row for each distinct id.
    pub fn new(
        table: Arc<proto::Table>,
        optimizer: proto::Optimizer,
        selection: Arc<Selection>,
        values: Shared<f32>,
        precision: Precision,
    ) -> Self {
        assert_eq!(values.len(), selection.ids().len() * table.width as usize);
        let values = precision.encode(values);
        Self { table, optimizer, selection, precision, values, adjustment: Adjustment::default() }
    }

    /// With a penalty on all of the table's weights, or a limit.
    pub fn adjusted(self, adjustment: Adjustment) -> Self {
        Self { adjustment, ..self }
    }

    fn row_bytes(&self) -> usize {
        self.table.width as usize * self.precision.dtype().size()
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
        let dtype = gradient.precision.dtype();
        let ids = selection.id_bytes(rows);
        // A shard adds up the penalties of all pieces.
        let is_first = rows.start == selection.of_shard(link.position.shard).start;
        let Adjustment { l1, l2, limit, .. } = gradient.adjustment;
        let (l1, l2) = if is_first { (l1, l2) } else { (0.0, 0.0) };
        let rows = Envelope::rows(&table.name, dtype, table.width as usize, ids, values)
            .map_err(|error| link.error(Code::Internal, error))?;
        Ok(Update {
            gradient: Some(rows.with_distinct_ids()),
            optimizer: Some(gradient.optimizer),
            l1,
            l2,
            limit,
        })
    }

    /// Sends all of this shard's share but the last part, which it returns: that one ends the send.
    pub(super) async fn send_all_but_last(
        &self,
        link: &Link,
        seat: &Seat,
        hold: bool,
    ) -> Result<SendRequest, ClientError> {
        let sizes = |g: &Gradient| {
            (g.selection.of_shard(link.position.shard), g.row_bytes() + size_of::<u64>())
        };
        let parts = pack(self.gradients.iter().map(sizes), link.part_bytes());
        let last = parts.len() - 1;
        let request = &|part: usize| -> Result<SendRequest, ClientError> {
            let updates = parts[part].iter().map(|piece| self.update(piece, link));
            Ok(SendRequest {
                seat: Some(Seat { part: part as u32, is_last: part == last, ..seat.clone() }),
                weight: self.weight,
                updates: updates.collect::<Result<_, _>>()?,
                lookups: Vec::new(),
                hold,
                wants_norms: false,
            })
        };
        stream::iter(0..last)
            .map(|part| async move { link.call(request(part)?).await.map(drop) })
            .buffer_unordered(CALLS_IN_FLIGHT)
            .try_collect::<()>()
            .await?;
        request(last)
    }
}
