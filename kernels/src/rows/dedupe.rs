//! Finds a batch's distinct ids.

use std::cell::RefCell;
use std::hint::select_unpredictable;

use super::hash::mix64;
use crate::simd::{dispatch, prefetch_span};

const EMPTY: u32 = u32::MAX;

/// Even a batch without repeats leaves the table half empty, which keeps probes short.
const BUCKETS_PER_ID: usize = 2;

const PREFETCH_AHEAD: usize = 16;

/// The ids of one shard may share bits of their plain `mix64`, and would then crowd together.
const SALT: u64 = 0x243F_6A88_85A3_08D3;

/// The distinct `ids` in the order in which they first appear, and where each id went.
pub fn dedupe(ids: &[u64]) -> (Vec<u64>, Vec<u32>) {
    // Room for as many as there are ids is needed only meanwhile, so it is kept for the next call.
    thread_local!(static SCRATCH: RefCell<(Deduper, Vec<u64>)> = RefCell::default());
    let mut index = Vec::new();
    SCRATCH.with_borrow_mut(|(deduper, distinct)| {
        deduper.dedupe(ids, distinct, &mut index);
        (distinct.clone(), index)
    })
}

/// Finds distinct ids. Keep one and reuse it, to save allocating its table each time.
#[derive(Debug, Default)]
pub struct Deduper {
    /// Open addressing. A bucket holds a position in `unique` and no id, so that more fit in cache.
    buckets: Vec<u32>,
}

impl Deduper {
    /// Replaces `unique` with the distinct `ids` in order of first appearance, and `index` with
    /// where each id went: `unique[index[i]] == ids[i]`.
    ///
    /// # Panics
    /// If there are more than 2^30 ids.
    pub fn dedupe(&mut self, ids: &[u64], unique: &mut Vec<u64>, index: &mut Vec<u32>) {
        assert!(ids.len() <= 1 << 30, "cannot dedupe {} ids; the limit is 2^30", ids.len());
        self.buckets.clear();
        self.buckets.resize(ids.len() * BUCKETS_PER_ID, EMPTY);
        // Neither is cleared first: every entry is written before it is read.
        unique.resize(ids.len(), 0);
        index.resize(ids.len(), 0);

        home_buckets(ids, self.buckets.len() as u64, index);
        let count = insert_all(ids, &mut self.buckets, unique, index);
        unique.truncate(count);
    }
}

fn home_buckets(ids: &[u64], buckets: u64, homes: &mut [u32]) {
    dispatch!(move |_| {
        for (home, &id) in homes.iter_mut().zip(ids) {
            *home = ((mix64(id ^ SALT) >> 32).wrapping_mul(buckets) >> 32) as u32;
        }
    });
}

/// Turns `index` from home buckets into positions in `unique`, and returns how many those are.
///
/// Whether an id is new is a coin toss to the branch predictor, so both cases take one path: the id
/// is written after the known ones in case it is new, and an empty bucket is read as pointing there.
fn insert_all(ids: &[u64], buckets: &mut [u32], unique: &mut [u64], index: &mut [u32]) -> usize {
    let mut count = 0;
    for (at, &id) in ids.iter().enumerate() {
        if let Some(&home) = index.get(at + PREFETCH_AHEAD) {
            prefetch_span(buckets, home as usize, 1);
        }
        unique[count as usize] = id;
        let mut bucket = index[at] as usize;
        loop {
            let is_new = buckets[bucket] == EMPTY;
            let position = select_unpredictable(is_new, count, buckets[bucket]);
            if unique[position as usize] == id {
                buckets[bucket] = position;
                index[at] = position;
                count += u32::from(is_new);
                break;
            }
            bucket = if bucket + 1 == buckets.len() { 0 } else { bucket + 1 };
        }
    }
    count as usize
}
