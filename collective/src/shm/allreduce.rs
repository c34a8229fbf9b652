//! Three ways to reduce through shared memory. All fold in rank order, so all give the same bits.

#![allow(unsafe_code)]

use rowferry_kernels::{Part, copy, reduce};

use super::board::{Board, TRAY_DATA};
use crate::buffer::Region;
use crate::{Fold, Result, Signature, chunks, slice_of};

/// Up to this many bytes from all ranks together, saving a barrier is worth reading everything.
const SMALL_TOTAL: usize = 16 << 10;

/// Posts the start of `data` along with the signature, so that agreeing costs no extra barrier.
pub(super) fn post_first(board: &mut Board, call: &Signature, data: &[u8]) -> Result<()> {
    if is_small(board, data) {
        board.post(call, |tray| tray[..data.len()].copy_from_slice(data))
    } else {
        post_chunk(board, call, &data[..data.len().min(TRAY_DATA)])
    }
}

/// Reduces the caller's own memory through the trays, after [`post_first`].
pub(super) fn through_trays(
    board: &mut Board,
    call: &Signature,
    fold: &Fold,
    data: &mut [u8],
) -> Result<()> {
    if is_small(board, data) {
        everyone_folds_all(board, call, fold, data);
        return Ok(());
    }
    for range in chunks(data.len(), TRAY_DATA) {
        let is_posted = range.start == 0;
        let chunk = &mut data[range];
        if !is_posted {
            post_chunk(board, call, chunk)?;
        }
        fold_own_slice(board, call, fold, chunk);
        board.barrier(call)?;
        collect_other_slices(board, chunk);
    }
    Ok(())
}

/// Reduces buffers that every rank has mapped: each rank folds its slice and stores the result in
/// all of them. `offsets` says where each rank's data starts in its segment.
pub(super) fn in_place(
    board: &mut Board,
    call: &Signature,
    fold: &Fold,
    region: &Region,
    offsets: impl Iterator<Item = usize>,
    data: &mut [u8],
) -> Result<()> {
    let slice = slice_of(data.len(), board.rank, board.size());
    let mut own = Some(&mut data[slice.clone()]);
    let mut parts: Vec<Part<'_>> = Vec::with_capacity(board.size());
    for (rank, offset) in offsets.enumerate() {
        parts.push(Part::Update(own.take_if(|_| rank == board.rank).unwrap_or_else(|| {
            // SAFETY: each rank lends its buffer until the barrier below, and slices are disjoint.
            // A rank that gives up before then stops using these pages.
            unsafe { region.segments[rank].bytes_mut(offset + slice.start..offset + slice.end) }
        })));
    }
    reduce(call.wire_dtype(), fold.reduction(), &mut parts);
    board.barrier(call)
}

fn is_small(board: &Board, data: &[u8]) -> bool {
    data.len() <= SMALL_TOTAL / board.size()
}

fn everyone_folds_all(board: &Board, call: &Signature, fold: &Fold, data: &mut [u8]) {
    let len = data.len();
    let mut own = Some(data);
    let part = |rank| match own.take_if(|_| rank == board.rank) {
        Some(own) => Part::Update(own),
        // SAFETY: on this path no rank writes to a posted tray.
        None => Part::Read(unsafe { board.posted(rank, 0..len) }),
    };
    let mut parts: Vec<Part<'_>> = (0..board.size()).map(part).collect();
    reduce(call.wire_dtype(), fold.reduction(), &mut parts);
}

/// Posts the slices of `chunk` that other ranks will fold.
fn post_chunk(board: &mut Board, call: &Signature, chunk: &[u8]) -> Result<()> {
    let kept = slice_of(chunk.len(), board.rank, board.size());
    board.post(call, |tray| {
        copy(&chunk[..kept.start], &mut tray[..kept.start]);
        copy(&chunk[kept.end..], &mut tray[kept.end..chunk.len()]);
    })
}

/// A slice's result overwrites one of its inputs, whose cache lines the folding rank holds anyway.
fn keeper_of_result(owner: usize, size: usize) -> usize {
    (owner + 1) % size
}

fn fold_own_slice(board: &Board, call: &Signature, fold: &Fold, chunk: &mut [u8]) {
    let slice = slice_of(chunk.len(), board.rank, board.size());
    let keeper = keeper_of_result(board.rank, board.size());
    let mut own = Some(&mut chunk[slice.clone()]);
    let part = |rank| match own.take_if(|_| rank == board.rank) {
        Some(own) => Part::Update(own),
        // SAFETY: until the next barrier, this slice of every tray is this rank's alone.
        None if rank == keeper => Part::Update(unsafe { board.posted_mut(rank, slice.clone()) }),
        // SAFETY: as above.
        None => Part::Read(unsafe { board.posted(rank, slice.clone()) }),
    };
    let mut parts: Vec<Part<'_>> = (0..board.size()).map(part).collect();
    reduce(call.wire_dtype(), fold.reduction(), &mut parts);
}

fn collect_other_slices(board: &Board, chunk: &mut [u8]) {
    for owner in (0..board.size()).filter(|&owner| owner != board.rank) {
        let slice = slice_of(chunk.len(), owner, board.size());
        // SAFETY: all folding ended before the last barrier.
        let result = unsafe { board.posted(keeper_of_result(owner, board.size()), slice.clone()) };
        copy(result, &mut chunk[slice]);
    }
}
