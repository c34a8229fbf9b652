//! Reading rows from all shards.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use rowferry_serialization::{Envelope, Shared};
use rowferry_tensor::DType;
use tonic::Code;

use super::link::{CALLS_IN_FLIGHT, Link};
use super::parts::{Piece, pack};
use super::pending::{PendingCall, ResultSender};
use super::selection::Selection;
use crate::proto::{self, Precision, PrefetchRequest};
use crate::protocol::precision::floats;
use crate::transport::ClientError;

/// A request for some rows of one table. Its pending call ends once a call has carried it.
pub struct Lookup {
    table: Arc<proto::Table>,
    selection: Arc<Selection>,
    precision: Precision,
    sender: ResultSender<Fetched>,
}

impl Lookup {
    pub fn new(
        table: Arc<proto::Table>,
        selection: Arc<Selection>,
        precision: Precision,
    ) -> (Self, PendingCall<Fetched>) {
        let (sender, pending) = PendingCall::channel("a prefetch");
        (Self { table, selection, precision, sender }, pending)
    }
}

/// Rows as they came off the wire. The thread that needs them makes the copy, if one is needed.
pub struct Fetched {
    pieces: Vec<Envelope>,
    values: usize,
}

impl Fetched {
    /// One row for each distinct id of the selection, in its order.
    pub fn into_values(self) -> Result<Shared<f32>, ClientError> {
        if let [whole] = &self.pieces[..] {
            return Ok(floats(whole)?);
        }
        let mut values = Vec::with_capacity(self.values);
        for piece in &self.pieces {
            match piece.layout()?.dtype() {
                DType::F32 => piece.append_values(&mut values)?,
                _ => values.extend_from_slice(&floats(piece)?),
            }
        }
        Ok(values.into())
    }
}

/// The pieces that one shard has answered, each with the number of its look-up.
pub(super) type Answers = Vec<(usize, Envelope)>;

/// One message's worth of the look-ups that one shard must answer.
pub(super) struct Query<'a> {
    lookups: &'a [Lookup],
    pieces: Vec<Piece>,
}

impl<'a> Query<'a> {
    pub(super) fn all(lookups: &'a [Lookup], link: &Link) -> Vec<Self> {
        let row_bytes = |lookup: &Lookup| (lookup.table.width as usize * 4).max(size_of::<u64>());
        let shard = link.position.shard;
        let items = lookups.iter().map(|it| (it.selection.of_shard(shard), row_bytes(it)));
        let mut parts = pack(items, link.part_bytes());
        for pieces in &mut parts {
            pieces.retain(|piece| !piece.rows.is_empty());
        }
        parts.retain(|pieces| !pieces.is_empty());
        parts.into_iter().map(|pieces| Self { lookups, pieces }).collect()
    }

    pub(super) fn ids(&self, link: &Link) -> Result<Vec<proto::Lookup>, ClientError> {
        let ids = self.pieces.iter().map(|Piece { item, rows }| {
            let Lookup { table, selection, precision, .. } = &self.lookups[*item];
            Envelope::dense(&table.name, DType::I64, &[rows.len()], selection.id_bytes(rows))
                .map(|ids| proto::Lookup { ids: Some(ids), precision: (*precision).into() })
        });
        ids.collect::<Result<_, _>>().map_err(|error| link.error(Code::Internal, error))
    }

    /// Checks that `rows` is what this query asked for.
    pub(super) fn accept(&self, rows: Vec<Envelope>, link: &Link) -> Result<Answers, ClientError> {
        let fits = |(piece, rows): (&Piece, &Envelope)| {
            let shape = [piece.rows.len(), self.lookups[piece.item].table.width as usize];
            rows.layout().is_ok_and(|layout| layout.shape() == shape)
        };
        if rows.len() != self.pieces.len() || !self.pieces.iter().zip(&rows).all(fits) {
            return Err(link.error(Code::Internal, "its reply does not have the rows asked for"));
        }
        Ok(self.pieces.iter().map(|piece| piece.item).zip(rows).collect())
    }
}

/// Sends `queries` to one shard. `request` holds the caller and the versions.
pub(super) async fn fetch(
    link: &Link,
    request: &PrefetchRequest,
    queries: &[Query<'_>],
) -> Result<Answers, ClientError> {
    let calls = queries.iter().map(|query| async move {
        let request = PrefetchRequest { lookups: query.ids(link)?, ..request.clone() };
        query.accept(link.call(request).await?.rows, link)
    });
    stream::iter(calls.collect::<Vec<_>>()).buffered(CALLS_IN_FLIGHT).try_concat().await
}

/// Sends the first query for one shard with `call`, which ends a round. Any others follow it.
pub(super) async fn piggyback<F>(
    link: &Link,
    lookups: &[Lookup],
    version: &PrefetchRequest,
    call: impl FnOnce(Vec<proto::Lookup>) -> F,
) -> Result<Answers, ClientError>
where
    F: Future<Output = Result<Vec<Envelope>, ClientError>>,
{
    let queries = Query::all(lookups, link);
    let Some((first, later)) = queries.split_first() else {
        return call(Vec::new()).await.map(|_| Answers::new());
    };
    let mut answers = first.accept(call(first.ids(link)?).await?, link)?;
    answers.extend(fetch(link, version, later).await?);
    Ok(answers)
}

/// Ends each look-up's pending call from the shards' answers, given in shard order.
pub(super) fn resolve(lookups: Vec<Lookup>, answers: Result<Vec<Answers>, ClientError>) {
    let mut pieces = vec![Vec::new(); lookups.len()];
    let outcome = answers.map(|answers| {
        for (item, piece) in answers.into_iter().flatten() {
            pieces[item].push(piece);
        }
    });
    for (Lookup { table, selection, sender, .. }, pieces) in lookups.into_iter().zip(pieces) {
        let values = selection.ids().len() * table.width as usize;
        sender.send(outcome.clone().map(|()| Fetched { pieces, values }));
    }
}
