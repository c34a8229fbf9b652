//! Passes over rows that the executor's threads share.
//!
//! Such a pass waits for memory, and each core can wait for only so many lines at a time.

use std::ops::Range;

use super::threads::Executor;
use crate::rows::{
    ABSENT, Bagging, Chunks, Fresh, build_in_parts, gather, gather_strided, pool_backward_strided,
    pool_from, scatter_add, scatter_add_strided, strided_len,
};

/// Rows are handled about this many values at a time, so that each pass over a block finds in the
/// cache what the pass before it touched.
const BLOCK_VALUES: usize = 1 << 14;
/// In [`Executor::by_target`] every thread reads the whole index, so more would gain little.
const MOST_TARGET_RANGES: usize = 8;
const SAMPLES: usize = 256;

/// The rows of `width` values that make one block.
pub fn block_rows(width: usize) -> usize {
    BLOCK_VALUES.div_ceil(width)
}

impl Executor {
    /// A new array of `rows` rows. `fill(range, part)` writes one block of them.
    pub fn rows(
        &self,
        rows: usize,
        width: usize,
        fill: impl Fn(Range<usize>, Fresh<'_>) + Sync,
    ) -> Vec<f32> {
        let block = block_rows(width);
        build_in_parts(rows * width, block * width, |parts| {
            self.for_each(rows * width, parts.enumerate(), |(number, part)| {
                fill(number * block..rows.min((number + 1) * block), part)
            });
        })
    }

    pub fn zeros(&self, rows: usize, width: usize) -> Vec<f32> {
        self.rows(rows, width, |_, part| {
            part.zeroed();
        })
    }

    /// Row `index[i]` of `source`, for each `i`.
    pub fn expand(&self, source: &[f32], width: usize, index: &[u32]) -> Vec<f32> {
        self.rows(index.len(), width, |rows, part| {
            part.gathered(source, width, width, &index[rows]);
        })
    }

    /// Like `expand`, into an array that exists and has its rows `stride` apart.
    pub fn expand_into(
        &self,
        source: &[f32],
        width: usize,
        index: &[u32],
        (out, stride): (&mut [f32], usize),
    ) {
        let needed = strided_len(index.len(), width, stride);
        assert_eq!(out.len(), needed, "`out` needs one row for each index");
        if out.is_empty() {
            return;
        }
        let block = block_rows(width);
        let blocks = index.chunks(block).zip(out.chunks_mut(block * stride));
        self.for_each(index.len() * width, blocks, |(index, out)| {
            gather_strided((source, width), width, index, (out, stride));
        });
    }

    /// Writes one pooled row for each bag to `out`. An empty bag gives zeros. The rows that `index`
    /// counts are those of `pieces`, one after another.
    pub fn pool(
        &self,
        pieces: &[&[f32]],
        width: usize,
        index: &[u32],
        bags: Bagging<'_>,
        (out, stride): (&mut [f32], usize),
    ) {
        let needed = strided_len(bags.count(index), width, stride);
        assert_eq!(out.len(), needed, "`out` needs a row per bag");
        if out.is_empty() {
            return;
        }
        let block = block_rows(width);
        let mut rows = Vec::with_capacity(pieces.iter().map(|piece| piece.len() / width).sum());
        for piece in pieces {
            rows.extend(piece.chunks_exact(width));
        }
        let blocks = out.chunks_mut(block * stride).enumerate();
        self.for_each(index.len() * width, blocks, |(number, out)| {
            pool_from(number * block, &rows, width, index, bags, (out, stride));
        });
    }

    /// Takes the gradient of `expand_into`, or with `bags` of `pool`, back to its `rows` rows.
    pub fn merge(
        &self,
        (gradient, stride): (&[f32], usize),
        width: usize,
        index: &[u32],
        bags: Option<Bagging<'_>>,
        rows: usize,
    ) -> Vec<f32> {
        let count = bags.map_or(index.len(), |bags| bags.count(index));
        assert_eq!(gradient.len(), strided_len(count, width, stride), "the gradient lacks rows");
        if width == 0 {
            return Vec::new();
        }
        let Chunks { index, owners } = Chunks::new(index, rows);
        let mut sums = self.zeros(rows + owners.len(), width);
        match bags {
            Some(bags) => pool_backward_strided((gradient, stride), width, &index, bags, &mut sums),
            None if stride == width => self.by_target(
                (gradient, width),
                &index,
                (&mut sums, width),
                |terms, index, sums| scatter_add(terms, width, index, 1.0, sums),
            ),
            None => scatter_add_strided((gradient, stride), width, &index, 1.0, &mut sums),
        }
        let (first, further) = sums.split_at_mut(rows * width);
        scatter_add(further, width, &owners, 1.0, first);
        sums.truncate(rows * width);
        sums
    }

    /// Brings row `i` of `values` to row `index[i]` of `out` by `work(values, index, out)`. Each
    /// thread gets a range of `out` and the rows bound for it, in their order.
    pub fn by_target(
        &self,
        (values, width): (&[f32], usize),
        index: &[u32],
        (out, stride): (&mut [f32], usize),
        work: impl Fn(&[f32], &[u32], &mut [f32]) + Sync,
    ) {
        let threads = self.threads_for(values.len()).min(MOST_TARGET_RANGES);
        if threads == 1 {
            return work(values, index, out);
        }
        let mut rest = out;
        let block = block_rows(width);
        let ranges = even_ranges(index, threads, (rest.len() / stride) as u32).into_iter();
        let tasks = ranges.map(|range| {
            let out = rest.split_off_mut(..range.len() * stride);
            (range, out.expect("the ranges cover `out` once"))
        });
        self.for_each(values.len(), tasks, |(range, out)| {
            let mut sources = vec![0; block];
            let mut targets = vec![0; block];
            let mut picked = vec![0.0; block * width];
            let mut count = 0;
            for (source, &target) in index.iter().enumerate() {
                // Writing every entry and keeping some spares a branch that cannot be predicted.
                sources[count] = source as u32;
                targets[count] = target.wrapping_sub(range.start);
                count += usize::from(targets[count] < range.end - range.start);
                if count == block || source + 1 == index.len() {
                    let picked = &mut picked[..count * width];
                    gather(values, width, width, &sources[..count], picked);
                    work(picked, &targets[..count], out);
                    count = 0;
                }
            }
        });
    }
}

/// Cuts `0..rows` into ranges that `index` hits about equally often.
fn even_ranges(index: &[u32], count: usize, rows: u32) -> Vec<Range<u32>> {
    let sample = index.iter().step_by(index.len().div_ceil(SAMPLES) | 1);
    let mut sample: Vec<u32> = sample.copied().filter(|&row| row != ABSENT).collect();
    sample.sort_unstable();
    let cut = |number: usize| match number {
        0 => 0,
        _ => sample.get(sample.len() * number / count).copied().unwrap_or(rows),
    };
    (0..count).map(|number| cut(number)..cut(number + 1)).collect()
}
