//! Sending one round's gradients to one shard.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use rowferry_kernels::Adjustment;
use rowferry_serialization::{DecodeError, Envelope, Shared};
use tonic::Code;

use super::bags::BagGradient;
use super::link::{CALLS_IN_FLIGHT, Link};
use super::parts::{Piece, pack};
use super::selection::Selection;
use crate::proto::{self, Precision, Seat, SendRequest, Update};
use crate::transport::ClientError;

enum Values {
    /// One for each distinct id.
    Rows(Bytes),
    Bags(Arc<BagGradient>),
}

/// The gradient of a selection's ids.
pub struct Gradient {
    table: Arc<proto::Table>,
    optimizer: proto::Optimizer,
    selection: Arc<Selection>,
    precision: Precision,
    values: Values,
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
        let values = Values::Rows(precision.encode(values));
        Self { table, optimizer, selection, precision, values, adjustment: Adjustment::default() }
    }

    /// `bags` must have been made for this selection and width.
    pub fn of_bags(
        table: Arc<proto::Table>,
        optimizer: proto::Optimizer,
        selection: Arc<Selection>,
        bags: Arc<BagGradient>,
    ) -> Self {
        let (precision, adjustment) = (Precision::F32, Adjustment::default());
        Self { table, optimizer, selection, precision, values: Values::Bags(bags), adjustment }
    }

    /// With a penalty on all of the table's weights, or a limit.
    pub fn adjusted(self, adjustment: Adjustment) -> Self {
        Self { adjustment, ..self }
    }

    fn row_bytes(&self) -> usize {
        self.table.width as usize * self.precision.dtype().size()
    }

    /// The units into which a shard's part may be cut, and the bytes of each.
    fn units(&self, shard: u32) -> (Range<usize>, usize) {
        match &self.values {
            Values::Rows(_) => {
                (self.selection.of_shard(shard), self.row_bytes() + size_of::<u64>())
            }
            Values::Bags(bags) => (0..1, bags.bytes(&self.selection)),
        }
    }

    fn update(&self, units: &Range<usize>, shard: u32) -> Result<Update, DecodeError> {
        let Self { table, selection, .. } = self;
        let (gradient, bags) = match &self.values {
            Values::Rows(values) => {
                let values =
                    values.slice(units.start * self.row_bytes()..units.end * self.row_bytes());
                let (dtype, width) = (self.precision.dtype(), table.width as usize);
                let rows =
                    Envelope::rows(&table.name, dtype, width, selection.id_bytes(units), values)?;
                (rows.with_distinct_ids(), None)
            }
            Values::Bags(bags) => {
                let (rows, bags) = bags.for_shard(table, selection, selection.of_shard(shard))?;
                (rows.with_distinct_ids(), Some(bags))
            }
        };
        // A shard adds up the penalties of all pieces.
        let Adjustment { l1, l2, limit, .. } = self.adjustment;
        let (l1, l2) = if units.start == self.units(shard).0.start { (l1, l2) } else { (0.0, 0.0) };
        Ok(Update {
            gradient: Some(gradient),
            optimizer: Some(self.optimizer),
            l1,
            l2,
            limit,
            bags,
        })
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
        let update = self.gradients[*item].update(rows, link.position.shard);
        update.map_err(|error| link.error(Code::Internal, error))
    }

    /// Sends all of this shard's share but the last part, which it returns: that one ends the send.
    pub(super) async fn send_all_but_last(
        &self,
        link: &Link,
        seat: &Seat,
        hold: bool,
    ) -> Result<SendRequest, ClientError> {
        let units = self.gradients.iter().map(|gradient| gradient.units(link.position.shard));
        let parts = pack(units, link.part_bytes());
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
