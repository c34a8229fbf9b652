//! Reads batches and finds their distinct ids on a thread of its own, ahead of the steps.
//!
//! That is a fifth of a small model's work. It fills the time in which a core would wait for
//! another rank, or for a part of the step that has one thread.

use std::iter::Take;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, Scope};

use rowferry::{PreparedIds, Table};
use rowferry_dataset::{Batch, Batches};
use rowferry_timeline::{Track, span};

use crate::error::{Error, Result};
use crate::memory::batches_ahead;

/// A batch whose ids have been taken out and deduplicated.
pub(super) type LoadedBatch = (Batch, PreparedIds);

/// Starts to read global batches of `batch` rows. Dropping the receiver ends the thread.
pub(super) fn start<'scope>(
    scope: &'scope Scope<'scope, '_>,
    mut batches: Take<Batches<'scope>>,
    batch: usize,
    table: Table,
) -> Result<Receiver<Result<LoadedBatch>>> {
    let (sender, receiver) = mpsc::sync_channel(batches_ahead(batch) as usize);
    let mut load_next = move || {
        let _span = span(Track::Reading, "read a batch");
        batches.next().map(|batch| {
            let mut batch = batch?;
            let ids = table.prepare(&std::mem::take(&mut batch.ids))?;
            Ok((batch, ids))
        })
    };
    let load_all = move || {
        while let Some(loaded) = load_next() {
            if sender.send(loaded).is_err() {
                break;
            }
        }
    };
    let thread = thread::Builder::new().name("rf-read".to_owned());
    thread.spawn_scoped(scope, load_all).map_err(Error::NoThread)?;
    Ok(receiver)
}
