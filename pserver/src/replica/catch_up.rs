//! A primary copies its job to the other replica. The job goes on, except during a short last pass.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rowferry_serialization::bytes_of;
use rowferry_timeline::Track;
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::pair::{Called, State, fault_of_backup, moved, to_its_end};
use super::route::Role;
use crate::catalog::{Entry, Owner};
use crate::proto::copy_request::{End, NewTable, Piece, Records, Rounds, Stashed, Tail};
use crate::proto::{self, CatchUpReply, CopyRequest};
use crate::protocol::history::History;

type Result<T> = std::result::Result<T, Status>;

/// Passes go on while each sends under half of what the one before did, and over this many bytes.
const SHORT_PASS: usize = 1 << 20;
const STASH_PIECE: u64 = 1 << 20;
const POLL: Duration = Duration::from_millis(1);

/// All that a replica needs of a table besides its rows.
#[derive(Serialize, Deserialize)]
pub(super) struct TableEnd {
    pub declared: proto::Table,
    pub term: u64,
    pub owner: Option<Owner>,
    pub history: History,
    pub changes: (proto::Caller, u64),
    pub released_by: Vec<u32>,
    pub checkpoint: Vec<proto::Layer>,
}

pub(super) async fn answer(called: Called) -> Result<CatchUpReply> {
    if called.duty.role != Role::Alone {
        return Err(Status::invalid_argument("only a primary with no backup can make a copy"));
    }
    // A repeat waits here for the call that it repeats.
    let mut attempts = called.pair.copies.clone().lock_owned().await;
    if called.pair.state.borrow().epoch == called.duty.epoch + 1 {
        return Ok(CatchUpReply {});
    }
    called.admit()?;
    *attempts += 1;
    let copier = Copier { called, attempt: *attempts, tables: Vec::new(), stashes: HashMap::new() };
    to_its_end(attempts, copier.run()).await.map(|()| CatchUpReply {})
}

struct Copier {
    called: Called,
    attempt: u64,
    /// Those that it has begun.
    tables: Vec<Arc<Entry>>,
    /// By table, the checksum of the stash that it has sent.
    stashes: HashMap<String, u64>,
}

impl Copier {
    async fn run(mut self) -> Result<()> {
        let Called { pair, duty, shard, .. } = self.called.clone();
        let start = Instant::now();
        let outcome = tokio::select! {
            biased;
            () = pair.until(|state| state.epoch != duty.epoch) => Err(moved()),
            outcome = shard.unless_closed(self.copy()) => outcome,
        };
        let mut is_done = false;
        pair.state.send_modify(|state| {
            if state.epoch != duty.epoch || !state.is_paused {
                return;
            }
            is_done = outcome.is_ok();
            *state = State { epoch: duty.epoch + u64::from(is_done), is_paused: false, copy: None };
            for entry in self.called.tables() {
                // The other may have got the end, and then has this term too.
                if is_done {
                    entry.standing.lock().known.is_alone = false
                } else {
                    entry.go_alone()
                }
            }
        });
        if !self.tables.is_empty() {
            rowferry_timeline::since(start, Track::Answers, "copy to the other replica");
        }
        self.set_mirrored(self.tables.clone(), false).await?;
        outcome?;
        if !is_done {
            return Err(moved());
        }
        tracing::info!(took = ?start.elapsed(), "the other replica has caught up");
        Ok(())
    }

    async fn set_mirrored(&self, tables: Vec<Arc<Entry>>, is_mirrored: bool) -> Result<()> {
        let set = move || {
            tables.iter().for_each(|entry| entry.table.write().set_mirrored(is_mirrored));
            Ok(())
        };
        self.called.shard.offload(set).await
    }

    async fn send(&self, piece: Piece) -> Result<()> {
        let Called { pair, duty, shard, .. } = &self.called;
        let request = CopyRequest { attempt: self.attempt, piece: Some(piece) };
        pair.call(Some(*duty), &request).await.map_err(fault_of_backup)?;
        shard.calls.note_copied("sent", &request);
        Ok(())
    }

    /// It ends with the job paused.
    async fn copy(&mut self) -> Result<()> {
        let Called { pair, job, .. } = self.called.clone();
        self.send(Piece::Job(pair.join.clone())).await?;
        loop {
            self.pass_until_short().await?;
            while job.optimizers.any(Option::is_some) {
                tokio::time::sleep(POLL).await;
            }
            let _no_edits = pair.edits.lock().await;
            // A load may have replaced a table meanwhile, and the job need not wait for all of that.
            if !self.lacking().await?.is_empty() {
                self.pass_until_short().await?;
            }
            self.set_paused(true);
            let _no_rounds = pair.rounds.write().await;
            while job.optimizers.is_closing() || job.channels.is_closing() {
                tokio::time::sleep(POLL).await;
            }
            // Gradients that are held are not copied, so the last pass needs a moment without any.
            if !job.optimizers.any(Option::is_some) {
                let start = Instant::now();
                let outcome = self.finish().await;
                rowferry_timeline::since(start, Track::Answers, "last pass of a copy");
                return outcome;
            }
            self.set_paused(false);
        }
    }

    fn set_paused(&self, is_paused: bool) {
        let Called { pair, duty, .. } = &self.called;
        pair.state.send_modify(|state| state.is_paused = is_paused && state.epoch == duty.epoch);
    }

    async fn pass_until_short(&mut self) -> Result<()> {
        let mut before = usize::MAX;
        loop {
            let bytes = self.pass().await?;
            if bytes <= SHORT_PASS || bytes >= before / 2 {
                return Ok(());
            }
            before = bytes;
        }
    }

    /// The job's tables of which the other replica has nothing to build on.
    async fn lacking(&self) -> Result<Vec<Arc<Entry>>> {
        let (tables, begun) = (self.called.tables(), self.tables.clone());
        let is_lacking = move |entry: &Arc<Entry>| {
            !entry.table.read().is_mirrored() || !begun.iter().any(|it| Arc::ptr_eq(it, entry))
        };
        let find = move || Ok(tables.into_iter().filter(is_lacking).collect());
        self.called.shard.offload(find).await
    }

    /// Sends all that the other replica lacks just now, and returns the bytes of that.
    async fn pass(&mut self) -> Result<usize> {
        for entry in self.lacking().await? {
            let own = entry.clone();
            let [rows, counts] =
                self.called.shard.offload(move || Ok(own.table.read().lengths())).await?;
            let new = NewTable {
                rows,
                counts,
                table: Some(entry.declared.lock().clone()),
                term: entry.standing.lock().known.term,
                owner: to_json(&entry.ownership.lock().owner),
            };
            self.send(Piece::Table(new)).await?;
            self.tables.push(entry.clone());
            self.set_mirrored(vec![entry], true).await?;
        }
        let mut bytes = 0;
        for entry in self.called.tables() {
            for are_counts in [false, true] {
                bytes += self.send_records(&entry, are_counts).await?;
            }
        }
        self.send_stashes().await?;
        Ok(bytes)
    }

    async fn send_records(&self, entry: &Arc<Entry>, are_counts: bool) -> Result<usize> {
        let (mut cursor, mut bytes) = (0, 0);
        loop {
            let own = entry.clone();
            let next = move || {
                let piece = own.table.write().next_piece(are_counts, &mut cursor);
                Ok((piece.map_err(|why| own.failed(why))?, cursor))
            };
            let (Some(piece), next) = self.called.shard.offload(next).await? else {
                return Ok(bytes);
            };
            cursor = next;
            if piece.ids.len() + piece.removed.len() > 0 {
                bytes += size_of_val(&piece.values[..]) + size_of_val(&piece.ids[..]);
                let records = Records {
                    table: entry.name().to_owned(),
                    are_counts,
                    removed: bytes_of(piece.removed),
                    ids: bytes_of(piece.ids),
                    values: bytes_of(piece.values),
                    touched: bytes_of(piece.touched),
                };
                self.send(Piece::Records(records)).await?;
            }
            if cursor == 0 {
                return Ok(bytes);
            }
        }
    }

    async fn send_stashes(&mut self) -> Result<()> {
        let Called { shard, job, .. } = self.called.clone();
        for stash in
            shard.offload(move || Ok(Vec::from_iter(job.stashes.lock().values().cloned()))).await?
        {
            let file = stash.contents.clone();
            if self.stashes.insert(file.table.clone(), file.head_checksum)
                == Some(file.head_checksum)
            {
                continue;
            }
            for offset in (0..file.bytes).step_by(STASH_PIECE as usize) {
                let mut data = vec![0; STASH_PIECE.min(file.bytes - offset) as usize];
                let own = stash.clone();
                let read = move || Ok(own.file.read_exact_at(&mut data, offset).map(|()| data)?);
                let data = shard.offload(read).await?.into();
                let (file, folder) = (Some(file.clone().into()), stash.folder.clone());
                self.send(Piece::Stashed(Stashed { file, folder, offset, data })).await?;
            }
        }
        Ok(())
    }

    /// Nothing changes meanwhile.
    async fn finish(&mut self) -> Result<()> {
        let Called { shard, job, .. } = self.called.clone();
        self.pass().await?;
        let mut ends = Vec::new();
        for entry in self.called.tables() {
            let history = *entry.history.lock();
            let saved = entry.clone();
            let checkpoint = shard.offload(move || Ok(saved.saved_as().layers)).await?;
            ends.push(TableEnd {
                declared: entry.declared.lock().clone(),
                term: entry.standing.lock().known.term,
                owner: entry.ownership.lock().owner,
                checkpoint,
                history,
                changes: history.changes,
                released_by: entry.released_by.lock().iter().copied().collect(),
            });
            let table = entry.name().to_owned();
            let tail = shard.offload(move || Ok(entry.table.read().tail())).await?;
            let rowferry_table::Tail { steps, history, eviction } = tail;
            self.send(Piece::Tail(Tail { table, steps, history, eviction: eviction.into() }))
                .await?;
        }
        for (name, finished, _) in job.optimizers.finished()? {
            self.send(Piece::Rounds(Rounds { name, finished, ..Rounds::default() })).await?;
        }
        for (name, finished, outcome) in job.channels.finished()? {
            let outcome = outcome.iter().map(|it| it.to_request()).collect::<Result<_>>()?;
            self.send(Piece::Rounds(Rounds { name, finished, is_channel: true, outcome })).await?;
        }
        self.send(Piece::End(End { tables: to_json(&ends) })).await
    }
}

fn to_json(value: &impl Serialize) -> bytes::Bytes {
    serde_json::to_vec(value).expect("no map has odd keys").into()
}
