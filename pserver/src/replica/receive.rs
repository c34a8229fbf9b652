//! A replica takes in its primary's copy, piece by piece.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytemuck::Pod;
use rowferry_table as table;
use tonic::Status;

use super::calls::{At, introduce};
use super::catch_up::TableEnd;
use super::pair::{Called, State, moved, to_its_end};
use crate::catalog::CopyStanding;
use crate::proto::copy_request::{NewTable, Piece, Records, Rounds, Stashed, Tail};
use crate::proto::{CopyReply, CopyRequest, JoinRequest, Standing};
use crate::round::exchange::ExchangeInput;
use crate::shard::Stash;

type Result<T> = std::result::Result<T, Status>;

pub(super) async fn answer(request: CopyRequest, at: At<'_>) -> Result<CopyReply> {
    at.shard.calls.note_copied("received", &request);
    let CopyRequest { attempt, piece } = request;
    let piece = match piece.ok_or_else(|| Status::invalid_argument("the piece is empty"))? {
        Piece::Job(join) => return begin(&join, attempt, at).await.map(|()| CopyReply {}),
        piece => piece,
    };
    let called = at.called()?;
    let turn = called.pair.edits.clone().lock_owned().await;
    let State { epoch, copy, .. } = *called.pair.state.borrow();
    if (epoch, copy) != (at.duty.epoch, Some((attempt, false))) {
        return Err(moved());
    }
    let shard = at.shard.clone();
    let work = async move { shard.offload(move || take(piece, &called, attempt)).await };
    to_its_end(turn, work).await.map(|()| CopyReply {})
}

/// Replaces the job, so that whatever it was still doing here can no longer change a table.
async fn begin(join: &JoinRequest, attempt: u64, at: At<'_>) -> Result<()> {
    let epoch = at.duty.epoch;
    let earlier = at.called().ok();
    let _turn = match &earlier {
        Some(earlier) => Some(earlier.pair.edits.lock().await),
        None => None,
    };
    // Another copy may have begun during that wait.
    if let Ok(Called { pair, .. }) = at.called() {
        let state = *pair.state.borrow();
        if (state.epoch, state.copy.map_or(0, |(attempt, _)| attempt)) >= (epoch, attempt) {
            return Err(moved());
        }
        pair.state.send_modify(|state| state.epoch = u64::MAX);
        for entry in at.called()?.tables() {
            entry.standing.lock().known.is_fenced = true;
        }
    }
    introduce(join, at, State { epoch, is_paused: false, copy: Some((attempt, false)) }, true)?;
    tracing::info!(replica = at.replica, "catching up with the other replica");
    Ok(())
}

fn malformed(why: impl ToString) -> Status {
    Status::invalid_argument(why.to_string())
}

fn take(piece: Piece, called: &Called, attempt: u64) -> Result<()> {
    match piece {
        Piece::Job(_) => Ok(()),
        Piece::Table(table) => new_table(table, called),
        Piece::Records(records) => take_records(&records, called),
        Piece::Tail(Tail { table, steps, history, eviction }) => {
            let eviction = eviction.try_into().map_err(|_| malformed("the tail is malformed"))?;
            let entry = called.shard.catalog.find(&table)?;
            let taken = entry.table.write().take_tail(&table::Tail { steps, history, eviction });
            taken.map_err(|why| entry.failed(why))
        }
        Piece::Stashed(stashed) => take_stashed(stashed, called),
        Piece::Rounds(Rounds { name, finished, is_channel: false, .. }) => {
            called.job.optimizers.get(&name).map(|it| it.resume(finished, None))
        }
        Piece::Rounds(Rounds { name, finished, outcome, .. }) => {
            let outcome = outcome.into_iter().map(ExchangeInput::check).collect::<Result<_>>()?;
            called.job.channels.get(&name).map(|it| it.resume(finished, outcome))
        }
        Piece::End(tables) => {
            end(serde_json::from_slice(&tables.tables).map_err(malformed)?, called)?;
            called.pair.state.send_modify(|state| state.copy = Some((attempt, true)));
            tracing::info!(replica = called.pair.replica, "caught up");
            Ok(())
        }
    }
}

fn new_table(
    NewTable { table, term, owner, rows, counts }: NewTable,
    called: &Called,
) -> Result<()> {
    let Called { shard, job, duty, .. } = called;
    let table = table.unwrap_or_default();
    if let Ok(old) = shard.catalog.find(&table.name) {
        if !old.is_open_for(duty.caller) && shard.catalog.standing_of(&table.name).rank() >= term {
            return Err(Status::already_exists(format!(
                "its server has other rows of table {:?}, which are no older; end the job, and \
                 keep or drop them with `rowferry tables`",
                table.name
            )));
        }
        shard.catalog.remove(&old, Some(&job.lease))?;
    }
    let known = Standing { is_fenced: true, ..Standing::default() };
    let entry = shard.catalog.declare_with(table, |entry| {
        *entry.standing.get_mut() = CopyStanding { known, job: Some(duty.caller) };
        entry.history.get_mut().is_stale = true;
    })?;
    entry.begin_change(Some(&job.lease))?;
    entry.ownership.lock().owner = serde_json::from_slice(&owner).map_err(malformed)?;
    entry.table.write().expect_copy([rows, counts]).map_err(|why| entry.failed(why))
}

fn take_records(records: &Records, called: &Called) -> Result<()> {
    fn values<T: Pod>(bytes: &[u8]) -> Vec<T> {
        bytemuck::pod_collect_to_vec(bytes)
    }
    let piece = table::Piece {
        removed: values(&records.removed),
        ids: values(&records.ids),
        values: values(&records.values),
        touched: values(&records.touched),
    };
    let entry = called.shard.catalog.find(&records.table)?;
    entry.check_ids(&piece.ids).and(entry.check_ids(&piece.removed))?;
    entry.table.write().take_piece(records.are_counts, &piece).map_err(|why| entry.failed(why))
}

fn take_stashed(Stashed { file, folder, offset, data }: Stashed, called: &Called) -> Result<()> {
    let contents: table::RowFile = file.unwrap_or_default().into();
    let name = contents.table.clone();
    let mut stashes = called.job.stashes.lock();
    if offset == 0 {
        stashes.remove(&name);
        let stash = Stash::create(&called.shard.storage, folder, |_| Ok(contents))?;
        stashes.insert(name.clone(), Arc::new(stash));
    }
    let stash = stashes.get(&name).ok_or_else(|| malformed("the stash has not begun"))?;
    Ok(stash.file.write_all_at(&data, offset)?)
}

fn end(tables: Vec<TableEnd>, called: &Called) -> Result<()> {
    let Called { shard, job, .. } = called;
    for entry in called.tables() {
        let Some(end) = tables.iter().find(|it| it.declared.name == entry.name()) else {
            shard.catalog.remove(&entry, Some(&job.lease))?;
            continue;
        };
        if let Some(bytes) = end.declared.max_bytes {
            entry.move_cap(bytes);
        }
        entry.table.write().checkpoint = end.checkpoint.iter().cloned().map(Into::into).collect();
        entry.ownership.lock().owner = end.owner;
        *entry.released_by.lock() = end.released_by.iter().copied().collect();
        let mut history = entry.history.lock();
        *history = end.history;
        history.changes = end.changes;
        drop(history);
        entry.standing.lock().known = Standing { term: end.term, ..Standing::default() };
    }
    Ok(())
}
