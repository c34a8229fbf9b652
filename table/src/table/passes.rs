//! Passes over all rows as they read now: all below the height, or else those that are stored.
//!
//! Each goes in the order of the ids, and sums by partition. So no bit depends on the shard count.

use std::io;
use std::ops::Range;

use rowferry_kernels::{Adjustment, score_rows};

use super::rows::Table;
use crate::placement::{PARTITIONS, id_at, partition_of};

/// The blocks of rows that a pass reads at a time, which its threads share.
const BLOCKS: usize = 16;

/// Of some values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Norms {
    pub magnitudes: f64,
    pub squares: f64,
    pub largest: f64,
}

impl Norms {
    fn of(values: &[f32]) -> Self {
        let magnitudes = || values.iter().map(|value| f64::from(value.abs()));
        Self {
            magnitudes: magnitudes().sum(),
            squares: magnitudes().map(|value| value * value).sum(),
            largest: magnitudes().fold(0.0, f64::max),
        }
    }

    pub fn add(&mut self, other: Self) {
        self.magnitudes += other.magnitudes;
        self.squares += other.squares;
        self.largest = self.largest.max(other.largest);
    }
}

/// A row and its score for some query.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    pub id: u64,
    pub score: f32,
}

impl Match {
    /// Keeps the `count` best, in order. Of equal scores, the lower id is the better.
    pub fn keep_best(matches: &mut Vec<Self>, count: usize) {
        matches.sort_unstable_by(|a, b| b.score.total_cmp(&a.score).then(a.id.cmp(&b.id)));
        matches.truncate(count);
    }
}

impl Table {
    /// The memory that this shard would need to store the rest of its rows below the height.
    pub fn bytes_of_unstored_rows(&self) -> u64 {
        let Some(height) = self.spec.height else { return 0 };
        let blocks = height / PARTITIONS as u64;
        let in_last = ids_of_block(blocks, &self.partitions, height).count() as u64;
        let own = blocks * self.partitions.len() as u64 + in_last;
        own.saturating_sub(self.rows.len() as u64).saturating_mul(self.rows.slot_bytes())
    }

    /// This shard's ids below the height, in ascending order and a block at a time.
    pub(super) fn id_blocks(&self) -> impl Iterator<Item = Vec<u64>> + use<> {
        let (height, partitions) = (self.spec.height.unwrap_or(0), self.partitions.clone());
        let blocks = height.div_ceil(PARTITIONS as u64);
        let step = (BLOCKS * self.block_rows()).div_ceil(partitions.len()) as u64;
        (0..blocks).step_by(step as usize).map(move |first| {
            let ids = first * PARTITIONS as u64..height.min((first + step) * PARTITIONS as u64);
            ids.filter(|&id| partitions.contains(&partition_of(id))).collect()
        })
    }

    /// Shows `visit` the ids and weights of all rows, and of the `others` too.
    fn pass(&self, others: &[u64], mut visit: impl FnMut(&[u64], &[f32])) -> io::Result<()> {
        let mut read =
            |ids: &[u64]| self.read_uncached(ids).map(|(weights, _)| visit(ids, &weights));
        if self.spec.height.is_some() {
            return self.id_blocks().try_for_each(|ids| read(&ids));
        }
        let mut ids = self.rows.ids();
        ids.extend(others);
        ids.sort_unstable();
        ids.dedup();
        ids.chunks(BLOCKS * self.block_rows()).try_for_each(read)
    }

    fn add_rows(&self, norms: &mut [Norms], ids: &[u64], rows: &[f32]) {
        for (&id, row) in ids.iter().zip(rows.chunks(self.spec.width)) {
            norms[partition_of(id) - self.partitions.start].add(Norms::of(row));
        }
    }

    /// Those of the weights, for each partition.
    pub fn norms(&self) -> io::Result<Vec<Norms>> {
        let mut known = self.norms.lock();
        if let Some(norms) = &*known {
            return Ok(norms.clone());
        }
        let mut norms = vec![Norms::default(); self.partitions.len()];
        self.pass(&[], |ids, weights| self.add_rows(&mut norms, ids, weights))?;
        Ok(known.insert(norms).clone())
    }

    /// Those of a merged gradient with its penalty and its limit, for each partition.
    pub fn gradient_norms<'a>(
        &self,
        adjustment: Adjustment,
        pieces: impl Iterator<Item = (&'a [u64], &'a [f32])>,
    ) -> io::Result<Vec<Norms>> {
        let width = self.spec.width;
        let mut norms = vec![Norms::default(); self.partitions.len()];
        if adjustment == Adjustment::default() {
            for (ids, gradients) in pieces {
                self.add_rows(&mut norms, ids, gradients);
            }
            return Ok(norms);
        }
        let mut add = |ids: &[u64], weights: &[f32], mut gradients: Vec<f32>| {
            let places: Vec<u32> = (0..ids.len() as u32).collect();
            adjustment.apply(weights, width, width, &places, &mut gradients);
            self.add_rows(&mut norms, ids, &gradients);
        };
        if !adjustment.has_penalty() {
            for (ids, gradients) in pieces {
                add(ids, &vec![0.0; gradients.len()], gradients.to_vec());
            }
            return Ok(norms);
        }
        let mut given: Vec<(u64, &[f32])> =
            pieces.flat_map(|(ids, rows)| ids.iter().copied().zip(rows.chunks(width))).collect();
        given.sort_unstable_by_key(|&(id, _)| id);
        let given_ids: Vec<u64> = given.iter().map(|&(id, _)| id).collect();
        let mut given = given.into_iter().peekable();
        self.pass(&given_ids, |ids, weights| {
            let mut gradients = vec![0.0; weights.len()];
            for (&id, gradient) in ids.iter().zip(gradients.chunks_mut(width)) {
                if let Some((_, row)) = given.next_if(|&(next, _)| next == id) {
                    gradient.copy_from_slice(row);
                }
            }
            add(ids, weights, gradients);
        })?;
        Ok(norms)
    }

    /// For each of the `queries`, the `count` rows with the highest dot product or cosine.
    pub fn top_k(
        &self,
        queries: &[f32],
        count: usize,
        is_cosine: bool,
    ) -> io::Result<Vec<Vec<Match>>> {
        let width = self.spec.width;
        // Each with the score that a row must beat. Later rows have higher ids, and so lose a tie.
        let mut found = vec![(Vec::new(), None); queries.len() / width];
        self.pass(&[], |ids, weights| {
            let work = weights.len() * found.len();
            let tasks = queries.chunks(width).zip(&mut found);
            self.resources.executor.for_each(work, tasks, |(query, (best, bar))| {
                let mut scores = vec![0.0; ids.len()];
                score_rows(query, weights, is_cosine, &mut scores);
                for (&id, score) in ids.iter().zip(scores) {
                    if bar.is_none_or(|bar| score > bar) {
                        best.push(Match { id, score });
                    }
                    if best.len() > 2 * count {
                        Match::keep_best(best, count);
                        *bar = best.last().map(|worst| worst.score);
                    }
                }
            });
        })?;
        let finish = |(mut best, _)| {
            Match::keep_best(&mut best, count);
            best
        };
        Ok(found.into_iter().map(finish).collect())
    }
}

fn ids_of_block(block: u64, partitions: &Range<usize>, height: u64) -> impl Iterator<Item = u64> {
    partitions.clone().map(move |partition| id_at(block, partition)).filter(move |&id| id < height)
}
