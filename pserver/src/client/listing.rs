//! Tables as all shards and their replicas together have them: declared, listed, accepted, dropped.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::{join_all, try_join_all};
use tonic::Code;

use super::handle::Client;
use super::link::Link;
use super::pending::PendingCall;
use super::session::Session;
use crate::proto::{
    self, AcceptRequest, DeclareReply, DeclareRequest, DescribeReply, DescribeRequest, DiskUsage,
    DropTableRequest, TableState,
};
use crate::protocol::history::find_loss;
use crate::transport::ClientError;

/// A table as all shards together have it.
#[derive(Debug)]
pub struct Listed {
    pub table: proto::Table,
    pub state: TableState,
    /// If a shard has lost rows, the error for a job that would go on with the rest.
    pub loss: Option<ClientError>,
    /// For each shard, if the table has ever had replicas.
    pub copies: Vec<Copies>,
}

/// How safe one shard of a table is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Copies {
    Two,
    /// The second has this many rows so far, and the first that many.
    CatchingUp(u64, u64),
    One,
}

/// One replica's part of a table.
type Copy = (Link, TableState);

fn is_fenced(state: &TableState) -> bool {
    state.standing.is_some_and(|it| it.is_fenced)
}

impl Copies {
    /// The newest comes first.
    fn of(copies: &[Copy]) -> Self {
        let [(_, newest), (_, other)] = copies else { return Self::One };
        match (newest.standing.unwrap_or_default(), other.standing.unwrap_or_default()) {
            (_, other_standing) if other_standing.term == 0 => {
                Self::CatchingUp(other.rows, newest.rows)
            }
            (standing, _) if !standing.is_alone && newest.rank() == other.rank() => Self::Two,
            _ => Self::One,
        }
    }
}

impl Session {
    fn listed(&self, table: proto::Table, shards: &[TableState]) -> Listed {
        let state = combined(shards);
        let loss = find_loss(shards).map(|shard| {
            let name = &table.name;
            let own = shards[shard].steps;
            let most = state.steps;
            let what = if shards[shard].is_stale {
                format!("is back at step {own}")
            } else {
                format!("does not have the same steps as on other shards: {own} here, and up to {most} there")
            };
            let why = format!(
                "this server was restarted and lost its rows, so table {name:?} {what}; resume from \
                 a checkpoint, go on without them after `rowferry tables accept`, or remove the \
                 table with `rowferry tables drop`"
            );
            self.links[shard].error(Code::FailedPrecondition, why)
        });
        Listed { table, state, loss, copies: Vec::new() }
    }
}

/// A table's state on all shards together. It is in a checkpoint only if all of it is in the same.
fn combined(shards: &[TableState]) -> TableState {
    let mut folders = shards.iter().filter(|it| !it.is_empty).map(|it| it.saved_in.clone());
    let first = folders.next().flatten();
    TableState {
        rows: shards.iter().map(|it| it.rows).sum(),
        bytes: shards.iter().map(|it| it.bytes).sum(),
        steps: shards.iter().map(|it| it.steps).max().unwrap_or(0),
        is_empty: shards.iter().all(|it| it.is_empty),
        holder: shards.iter().find_map(|it| it.holder.clone()),
        saved_in: folders.all(|folder| folder == first).then_some(first).flatten(),
        disk: shards.iter().filter_map(|it| it.disk).reduce(|sum, it| DiskUsage {
            memory_bytes: sum.memory_bytes + it.memory_bytes,
            file_bytes: sum.file_bytes + it.file_bytes,
            lookups: sum.lookups + it.lookups,
            misses: sum.misses + it.misses,
            read_bytes: sum.read_bytes + it.read_bytes,
            written_bytes: sum.written_bytes + it.written_bytes,
            // Shards wait side by side.
            wait_seconds: sum.wait_seconds.max(it.wait_seconds),
        }),
        ..TableState::default()
    }
}

async fn describe(link: &Link) -> Result<DescribeReply, ClientError> {
    let reply = link.call(DescribeRequest {}).await?;
    if let Some(held) = reply.position
        && held != link.position
        && !reply.tables.is_empty()
    {
        let why = format!(
            "it holds shard {} of {}; list the same servers in the same order as the job did",
            held.shard, held.shards
        );
        return Err(link.error(Code::InvalidArgument, why));
    }
    Ok(reply)
}

impl Session {
    /// By table and then by shard, all copies. A server may be out of reach if another has its shard.
    async fn copies(
        &self,
    ) -> Result<BTreeMap<String, (proto::Table, Vec<Vec<Copy>>)>, ClientError> {
        self.check_no_failure()?;
        let shards = self.links.len();
        let mut replicas = Vec::new();
        let mut failures = Vec::new();
        let replies = join_all(self.links.iter().map(describe).collect::<Vec<_>>()).await;
        for (link, reply) in self.links.iter().zip(replies) {
            match reply {
                Ok(mut first) => {
                    let second = first.second.take().filter(|it| !it.tables.is_empty());
                    let position = second.as_ref().and_then(|second| second.position);
                    let position = position.filter(|it| it.shards as usize == shards);
                    replicas
                        .extend(position.map(|it| link.to_second(it)).zip(second.map(|it| *it)));
                    replicas.insert(0, (link.clone(), first));
                }
                Err(error) => failures.push((link.position, error)),
            }
        }
        let mut tables = BTreeMap::new();
        for (link, reply) in replicas {
            for (table, state) in reply.tables.into_iter().zip(reply.states) {
                let (_, copies) =
                    tables.entry(table.name.clone()).or_insert((table, vec![Vec::new(); shards]));
                copies[link.position.shard as usize].push((link.clone(), state));
            }
        }
        for (position, error) in failures {
            let has_copy =
                |(_, copies): &(_, Vec<Vec<Copy>>)| !copies[position.shard as usize].is_empty();
            if !error.is_unreachable() || !tables.values().any(has_copy) {
                return Err(error);
            }
        }
        for copies in tables.values_mut().flat_map(|(_, copies)| copies) {
            copies
                .sort_by_key(|(_, it)| (Reverse(it.rank()), is_fenced(it), it.saved_in.is_none()));
        }
        Ok(tables)
    }

    /// A job with one replica uses the first copies, so none of those may be behind.
    fn check_first_copies(&self, table: &str, replies: &[DeclareReply]) -> Result<(), ClientError> {
        for reply in replies.iter().filter(|_| self.settings.replication.is_none()) {
            let (Some(position), Some(second)) = (reply.second_position, &reply.second) else {
                continue;
            };
            let first = replies.get(position.shard as usize).and_then(|it| it.state.as_ref());
            if first.is_some_and(|first| first.rank() < second.rank()) {
                let why = format!(
                    "its replica on another server has newer rows of table {table:?}; run the job \
                     with --replicas 2, or remove the table with `rowferry tables drop`"
                );
                return Err(self.links[position.shard as usize].error(Code::InvalidArgument, why));
            }
        }
        Ok(())
    }
}

impl Client {
    /// Creates a table on every shard, or checks the one that is there. The job takes
    /// hold of it, or shares it if it is frozen.
    pub fn declare(&self, table: proto::Table) -> PendingCall<Listed> {
        self.enqueue("a table's declaration", |session| async move {
            let request =
                DeclareRequest { table: Some(table.clone()), caller: session.settings.caller };
            // The first shard decides between jobs that start together.
            let mut replies = vec![session.links[0].call(request.clone()).await?];
            let others: Vec<_> =
                session.links[1..].iter().map(|it| it.call(request.clone())).collect();
            replies.extend(try_join_all(others).await?);
            session.check_first_copies(&table.name, &replies)?;
            session.may_refuse.fetch_or(replies.iter().any(|reply| reply.may_refuse), Relaxed);
            let shards: Vec<_> =
                replies.into_iter().map(|it| it.state.unwrap_or_default()).collect();
            Ok(session.listed(table, &shards))
        })
    }

    /// The tables that any shard holds, by name, once it is clear that the shards were listed in
    /// their order. From then on, this client reads the newest copies.
    pub fn describe(&self) -> PendingCall<Vec<Listed>> {
        self.enqueue("a listing of tables", |session| async move {
            let empty = TableState { is_empty: true, ..TableState::default() };
            let mut all = Vec::new();
            let mut newest_copies = BTreeMap::new();
            for (name, (table, copies)) in session.copies().await? {
                let newest = copies.iter().zip(&session.links).map(|(copies, link)| {
                    copies.first().cloned().unwrap_or_else(|| (link.clone(), empty.clone()))
                });
                let (links, states): (Vec<_>, Vec<_>) = newest.unzip();
                let mut listed = session.listed(table, &states);
                if let Some(shard) = states.iter().position(is_fenced) {
                    let why = format!(
                        "no copy of table {name:?} on this shard is known to be up to date; start all \
                         servers and run a job with --replicas 2, or go on with these rows after \
                         `rowferry tables accept`"
                    );
                    listed.loss = Some(links[shard].error(Code::FailedPrecondition, why));
                }
                // The shards of a table that is being trained have answered at different steps.
                listed.loss.take_if(|_| listed.state.holder.is_some());
                if states
                    .iter()
                    .any(|state| state.standing.is_some_and(|it| it.term > 0 || it.is_fenced))
                {
                    listed.copies = copies.iter().map(|copies| Copies::of(copies)).collect();
                    newest_copies.insert(name, links);
                }
                all.push(listed);
            }
            *session.newest_copies.lock() = newest_copies;
            Ok(all)
        })
    }

    /// Has the newest copies of a listed table take its rows to belong together, under this new `version`.
    pub fn accept(&self, table: proto::Table, version: u64) -> PendingCall<()> {
        let request = AcceptRequest { table: table.name.clone(), version };
        self.enqueue("an acceptance of rows", |session| async move {
            let steered = session.for_table(&table.name);
            let session = steered.as_ref().unwrap_or(&session);
            // A server that has come back empty lacks the table.
            session.broadcast(&DeclareRequest { table: Some(table), caller: None }).await?;
            session.broadcast(&request).await.map(drop)
        })
    }

    /// Removes all copies of a listed table, or only checks that it could.
    pub fn drop_table(&self, table: &str, only_check: bool) -> PendingCall<()> {
        let request =
            DropTableRequest { table: table.to_owned(), only_check, ..Default::default() };
        self.enqueue("a drop of a table", |session| async move {
            session.broadcast(&request).await?;
            if session.for_table(&request.table).is_some() {
                let links =
                    session.links.iter().map(|link| link.to_second(link.position)).collect();
                Session { links, ..(*session).clone() }.broadcast(&request).await?;
            }
            Ok(())
        })
    }
}
