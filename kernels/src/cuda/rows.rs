//! Rows on a GPU. Only the distinct ones cross the bus: they are expanded or pooled there, and so
//! are their gradients merged.

use super::device::Stream;
use super::error::Result;
use super::memory::{Allocation, Span};
use super::pinned::Pinned;
use super::program::Kernel;
use crate::rows::{Bagging, Pooling};

/// The values that one thread moves: 4 where that keeps them aligned.
fn step(width: usize, spans: [Span; 2]) -> usize {
    let is_aligned = spans.iter().all(|span| span.address().is_multiple_of(16));
    if width.is_multiple_of(4) && is_aligned { 4 } else { 1 }
}

/// A list of row numbers on a GPU.
pub struct Index {
    rows: Allocation,
    len: usize,
    /// One past the highest.
    end: usize,
}

impl Index {
    /// Queues a copy of `index`.
    pub fn new(stream: Stream, index: &[u32]) -> Result<Self> {
        let end = index.iter().max().map_or(0, |&highest| highest as usize + 1);
        Ok(Self { rows: Allocation::of(stream, index)?, len: index.len(), end })
    }

    /// Queues the twin of [`gather`](crate::gather).
    pub fn gather(&self, source: Span, width: usize, out: Span) -> Result<()> {
        assert!(source.bytes() >= 4 * self.end * width && out.bytes() == 4 * self.len * width);
        let step = step(width, [source, out]);
        let index = self.rows.span().address();
        let len = self.len as u64;
        let arguments =
            &mut [source.address(), width as u64, step as u64, index, len, out.address()];
        // SAFETY: the lengths were checked above.
        unsafe { out.stream().launch(Kernel::GatherRows, self.len * width / step, 1, arguments) }
    }
}

/// For each row of an output, the rows that add up to it, in order.
pub struct Sums {
    offsets: Allocation,
    terms: Index,
    factors: Option<Allocation>,
    is_mean: bool,
    rows: usize,
}

impl Sums {
    fn new(
        stream: Stream,
        offsets: &[u32],
        terms: &[u32],
        factors: Option<&[f32]>,
        is_mean: bool,
    ) -> Result<Self> {
        assert!(offsets.is_sorted() && offsets.last() == Some(&(terms.len() as u32)));
        assert!(factors.is_none_or(|factors| factors.len() == terms.len()));
        Ok(Self {
            offsets: Allocation::of(stream, offsets)?,
            terms: Index::new(stream, terms)?,
            factors: factors.map(|factors| Allocation::of(stream, factors)).transpose()?,
            is_mean,
            rows: offsets.len() - 1,
        })
    }

    /// The twin of [`Executor::pool`](crate::Executor::pool).
    pub fn pooling(stream: Stream, index: &[u32], bags: Bagging<'_>) -> Result<Self> {
        let offsets: Vec<u32> = bags.offsets.iter().map(|&offset| offset as u32).collect();
        Self::new(stream, &offsets, index, bags.weights, bags.pooling == Pooling::Mean)
    }

    /// The twin of [`scatter_add`](crate::scatter_add) into `rows` rows of zeros or, with `bags`, of
    /// [`pool_backward`](crate::pool_backward).
    pub fn merging(
        stream: Stream,
        index: &[u32],
        rows: usize,
        bags: Option<Bagging<'_>>,
    ) -> Result<Self> {
        let mut offsets = vec![0u32; rows + 1];
        for &row in index {
            offsets[row as usize + 1] += 1;
        }
        for row in 0..rows {
            offsets[row + 1] += offsets[row];
        }
        let mut next = offsets.clone();
        let mut terms = vec![0; index.len()];
        let mut place_of = |entry: usize| {
            next[index[entry] as usize] += 1;
            next[index[entry] as usize] as usize - 1
        };
        let Some(Bagging { offsets: bags, weights, pooling }) = bags else {
            for entry in 0..index.len() {
                terms[place_of(entry)] = entry as u32;
            }
            return Self::new(stream, &offsets, &terms, None, false);
        };
        let mut factors = vec![0.0; index.len()];
        for (bag, entries) in bags.windows(2).enumerate() {
            let divisor =
                if pooling == Pooling::Mean { (entries[1] - entries[0]) as f32 } else { 1.0 };
            for entry in entries[0]..entries[1] {
                let place = place_of(entry);
                let weight = weights.map_or(1.0, |weights| weights[entry]);
                terms[place] = bag as u32;
                factors[place] = weight / divisor;
            }
        }
        Self::new(stream, &offsets, &terms, Some(&factors), false)
    }

    /// Queues the sums over the rows of `source`.
    pub fn run(&self, source: Span, width: usize, out: Span) -> Result<()> {
        assert!(source.bytes() >= 4 * self.terms.end * width);
        assert!(out.bytes() == 4 * self.rows * width);
        let step = step(width, [source, out]);
        let arguments = &mut [
            source.address(),
            width as u64,
            step as u64,
            self.offsets.span().address(),
            self.terms.rows.span().address(),
            self.factors.as_ref().map_or(0, |factors| factors.span().address()),
            self.is_mean.into(),
            self.rows as u64,
            out.address(),
        ];
        // SAFETY: the lengths were checked above and in `new`.
        unsafe { out.stream().launch(Kernel::SumRows, self.rows * width / step, 1, arguments) }
    }

    /// Runs the sums, and waits for them to reach the host.
    pub fn run_to_host(&self, source: Span, width: usize, out: &mut [f32]) -> Result<()> {
        let sums = Allocation::new(source.stream(), size_of_val(out))?;
        self.run(source, width, sums.span())?;
        out.copy_from_slice(bytemuck::cast_slice(&Pinned::receive(sums.span())?));
        Ok(())
    }
}
