//! Reads batches and finds their distinct ids on a thread of its own, ahead of the steps.
//!
//! That is a fifth of a small model's work. It fills the time in which a core would wait for
//! another rank, or for a part of the step that has one thread.

use std::io;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, Scope};

use rowferry::Table;
use rowferry_timeline::{Track, span};

use crate::data::{Batch, Batches, SHUFFLE_WINDOW};
use crate::error::Result;

/// Small batches take more memory for their bookkeeping than for their ids.
const MOST_BATCHES: u64 = 512;

/// A batch without its ids, and those.
pub(super) type Fed = (Batch, rowferry::PreparedIds);

/// The batches that wait to be used. They must last while the next window of rows is read.
pub(crate) fn batches_ahead(batch: usize) -> u64 {
    (SHUFFLE_WINDOW / 2 / batch as u64).min(MOST_BATCHES)
}

/// Starts to read global batches of `batch` rows. Dropping the receiver ends the thread.
pub(super) fn start<'scope>(
    scope: &'scope Scope<'scope, '_>,
    mut batches: Batches<'scope>,
    batch: usize,
    table: Table,
) -> io::Result<Receiver<Result<Fed>>> {
    let (sender, receiver) = mpsc::sync_channel(batches_ahead(batch) as usize);
    let prepare = move || {
        let _span = span(Track::Reading, "read a batch");
        batches.next().map(|batch| {
            let mut batch = batch?;
            let selected = table.prepare(&std::mem::take(&mut batch.ids))?;
            Ok((batch, selected))
        })
    };
    let feed = move || std::iter::from_fn(prepare).try_for_each(|fed| sender.send(fed).ok());
    thread::Builder::new().name("rf-read".to_owned()).spawn_scoped(scope, feed)?;
    Ok(receiver)
}
