//! Three ways to reduce through shared memory. All fold in rank order, so all give the same bits.

#![allow(unsafe_code)]

use rowferry_kernels::{Part, copy, reduce};

use super::mailbox::{Mailboxes, SLOT_DATA};
use crate::backend::SliceUpdate;
use crate::buffer::Region;
use crate::{Fold, Result, Signature, chunks, slice_of};

/// Up to this many bytes from all ranks together, saving a barrier is worth reading everything.
const SMALL_TOTAL: usize = 16 << 10;

/// Posts the start of `data` along with the signature, so that agreeing costs no extra barrier.
pub(super) fn post_first(mailboxes: &mut Mailboxes, call: &Signature, data: &[u8]) -> Result<()> {
    if is_small(mailboxes, data) {
        mailboxes.post(call, |slot| slot[..data.len()].copy_from_slice(data))
    } else {
        post_chunk(mailboxes, call, &data[..data.len().min(SLOT_DATA)])
    }
}

/// Reduces the caller's own memory through the slots, after [`post_first`].
pub(super) fn through_slots(
    mailboxes: &mut Mailboxes,
    call: &Signature,
    fold: &Fold,
    data: &mut [u8],
) -> Result<()> {
    if is_small(mailboxes, data) {
        reduce_all_slots(mailboxes, call, fold, data);
        return Ok(());
    }
    for range in chunks(data.len(), SLOT_DATA) {
        let is_posted = range.start == 0;
        let chunk = &mut data[range];
        if !is_posted {
            post_chunk(mailboxes, call, chunk)?;
        }
        reduce_own_slice(mailboxes, call, fold, chunk);
        mailboxes.barrier(call)?;
        collect_other_slices(mailboxes, chunk);
    }
    Ok(())
}

/// Reduces buffers that every rank has mapped: each rank folds its slice and stores the result in
/// all of them, after any `update` of it. `offsets` says where each rank's data starts in its segment.
pub(super) fn in_place(
    mailboxes: &mut Mailboxes,
    call: &Signature,
    fold: &Fold,
    region: &Region,
    offsets: impl Iterator<Item = usize>,
    data: &mut [u8],
    update: Option<SliceUpdate<'_>>,
) -> Result<()> {
    let own = mailboxes.rank;
    let slice = slice_of(data.len(), own, mailboxes.size());
    let mut own_slice = Some(&mut data[slice.clone()]);
    let mut slices: Vec<&mut [u8]> = Vec::with_capacity(mailboxes.size());
    for (rank, offset) in offsets.enumerate() {
        slices.push(own_slice.take_if(|_| rank == own).unwrap_or_else(|| {
            // SAFETY: each rank grants access to its buffer until the barrier below, and slices are disjoint.
            // A rank that gives up before then stops using these pages.
            unsafe { region.segments[rank].bytes_mut(offset + slice.start..offset + slice.end) }
        }));
    }
    let mut parts = Vec::with_capacity(slices.len());
    for (rank, bytes) in slices.iter_mut().enumerate() {
        parts.push(if rank == own || update.is_none() {
            Part::Update(bytes)
        } else {
            Part::Read(bytes)
        });
    }
    reduce(call.wire_dtype(), fold.reduction(), &mut parts);
    if let Some(update) = update {
        let result = slices.swap_remove(own);
        update(fold, slice, result);
        for other in slices {
            copy(result, other);
        }
    }
    mailboxes.barrier(call)
}

fn is_small(mailboxes: &Mailboxes, data: &[u8]) -> bool {
    data.len() <= SMALL_TOTAL / mailboxes.size()
}

fn reduce_all_slots(mailboxes: &Mailboxes, call: &Signature, fold: &Fold, data: &mut [u8]) {
    let len = data.len();
    let mut own = Some(data);
    let part = |rank| match own.take_if(|_| rank == mailboxes.rank) {
        Some(own) => Part::Update(own),
        // SAFETY: on this path no rank writes to a posted slot.
        None => Part::Read(unsafe { mailboxes.posted(rank, 0..len) }),
    };
    let mut parts: Vec<Part<'_>> = (0..mailboxes.size()).map(part).collect();
    reduce(call.wire_dtype(), fold.reduction(), &mut parts);
}

/// Posts the slices of `chunk` that other ranks will fold.
fn post_chunk(mailboxes: &mut Mailboxes, call: &Signature, chunk: &[u8]) -> Result<()> {
    let kept = slice_of(chunk.len(), mailboxes.rank, mailboxes.size());
    mailboxes.post(call, |slot| {
        copy(&chunk[..kept.start], &mut slot[..kept.start]);
        copy(&chunk[kept.end..], &mut slot[kept.end..chunk.len()]);
    })
}

/// A slice's result overwrites one of its inputs, whose cache lines the folding rank holds anyway.
fn rank_with_result(owner: usize, size: usize) -> usize {
    (owner + 1) % size
}

fn reduce_own_slice(mailboxes: &Mailboxes, call: &Signature, fold: &Fold, chunk: &mut [u8]) {
    let slice = slice_of(chunk.len(), mailboxes.rank, mailboxes.size());
    let result_rank = rank_with_result(mailboxes.rank, mailboxes.size());
    let mut own = Some(&mut chunk[slice.clone()]);
    let part = |rank| match own.take_if(|_| rank == mailboxes.rank) {
        Some(own) => Part::Update(own),
        None if rank == result_rank => {
            // SAFETY: until the next barrier, this slice of every slot is this rank's alone.
            Part::Update(unsafe { mailboxes.posted_mut(rank, slice.clone()) })
        }
        // SAFETY: as above.
        None => Part::Read(unsafe { mailboxes.posted(rank, slice.clone()) }),
    };
    let mut parts: Vec<Part<'_>> = (0..mailboxes.size()).map(part).collect();
    reduce(call.wire_dtype(), fold.reduction(), &mut parts);
}

fn collect_other_slices(mailboxes: &Mailboxes, chunk: &mut [u8]) {
    for owner in (0..mailboxes.size()).filter(|&owner| owner != mailboxes.rank) {
        let slice = slice_of(chunk.len(), owner, mailboxes.size());
        // SAFETY: all folding ended before the last barrier.
        let result =
            unsafe { mailboxes.posted(rank_with_result(owner, mailboxes.size()), slice.clone()) };
        copy(result, &mut chunk[slice]);
    }
}
