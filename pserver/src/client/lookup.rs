//! Reading rows from all shards.

use std::sync::Arc;

use futures_util::future::{try_join, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use rowferry_serialization::{Envelope, Shared};
use rowferry_tensor::DType;
use tonic::Code;

use super::hosts::Outgoing;
use super::link::{CALLS_IN_FLIGHT, Link};
use super::parts::{Piece, pack};
use super::pending::{PendingCall, ResultSender};
use super::selection::Selection;
use super::session::Session;
use crate::proto::{self, Precision, PrefetchRequest, Seat};
use crate::protocol::precision::floats;
use crate::replica::Replicated;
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

    pub(super) fn table(&self) -> &str {
        &self.table.name
    }
}

/// Rows as they came off the wire. The thread that needs them makes the copy, if one is needed.
pub struct Fetched {
    pieces: Vec<Envelope>,
    values: usize,
}

impl Fetched {
    /// Like `into_values`, in the pieces in which they came.
    pub fn into_pieces(self) -> Result<Vec<Shared<f32>>, ClientError> {
        Ok(self.pieces.iter().map(floats).collect::<Result<_, _>>()?)
    }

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
struct Query<'a> {
    lookups: &'a [Lookup],
    pieces: Vec<Piece>,
}

impl<'a> Query<'a> {
    fn all(lookups: &'a [Lookup], link: &Link) -> Vec<Self> {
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

    fn ids(&self, link: &Link) -> Result<Vec<proto::Lookup>, ClientError> {
        let ids = self.pieces.iter().map(|Piece { item, rows }| {
            let Lookup { table, selection, precision, .. } = &self.lookups[*item];
            Envelope::dense(&table.name, DType::I64, &[rows.len()], selection.id_bytes(rows))
                .map(|ids| proto::Lookup { ids: Some(ids), precision: (*precision).into() })
        });
        ids.collect::<Result<_, _>>().map_err(|error| link.error(Code::Internal, error))
    }

    fn reply_bytes(&self) -> usize {
        let values =
            |piece: &Piece| piece.rows.len() * self.lookups[piece.item].table.width as usize;
        self.pieces.iter().map(values).sum::<usize>() * size_of::<f32>()
    }

    /// Checks that `rows` is what this query asked for.
    fn accept(&self, rows: Vec<Envelope>, link: &Link) -> Result<Answers, ClientError> {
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
async fn fetch(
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

impl Session {
    pub(super) async fn prefetch(&self, lookups: Vec<Lookup>) {
        let version = self.latest_version();
        let carry = |_, lookups| PrefetchRequest { lookups, ..version.clone() };
        let answers = self.fetch_with(None, &lookups, carry, |reply| reply.rows).await;
        resolve(lookups, answers);
    }

    /// Sends each shard's first query in the call that `carry` makes of it, and any others by
    /// themselves. With a `seat`, that call ends a round, so every shard gets one.
    pub(super) async fn fetch_with<C: Replicated>(
        &self,
        seat: Option<&Seat>,
        lookups: &[Lookup],
        mut carry: impl FnMut(usize, Vec<proto::Lookup>) -> C,
        rows_of: fn(C::Reply) -> Vec<Envelope>,
    ) -> Result<Vec<Answers>, ClientError> {
        self.check_no_failure()?;
        let version = self.latest_version();
        let queries: Vec<_> = self.links.iter().map(|link| Query::all(lookups, link)).collect();
        let mut calls = Vec::new();
        let mut later = Vec::new();
        for (shard, (link, queries)) in self.links.iter().zip(&queries).enumerate() {
            match queries.first() {
                Some(first) => {
                    let request = carry(shard, first.ids(link)?);
                    calls.push(Outgoing { shard, request, reply_bytes: first.reply_bytes() });
                }
                None if seat.is_none() => {}
                None => calls.push(Outgoing {
                    shard,
                    request: carry(shard, Vec::new()),
                    reply_bytes: 0,
                }),
            }
            later.push(fetch(link, &version, queries.get(1..).unwrap_or_default()));
        }
        let first = self.call_shards(seat, calls);
        let (replies, mut answers) = match seat {
            None => try_join(first, try_join_all(later)).await?,
            // Queries that waited for the round would take the room that a late worker's reads need.
            Some(_) => (first.await?, try_join_all(later).await?),
        };
        for (shard, reply) in replies {
            if let Some(first) = queries[shard].first() {
                answers[shard].splice(..0, first.accept(rows_of(reply), &self.links[shard])?);
            }
        }
        Ok(answers)
    }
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
