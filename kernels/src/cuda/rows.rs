//! Rows on a GPU. Only the distinct ones cross the bus: they are expanded or pooled there, and so
//! are their gradients merged. Many tables take as many copies and launches as one.

use std::borrow::Cow;

use super::device::Stream;
use super::error::Result;
use super::memory::Span;
use super::tasks::{Memory, RowTasks, Task, Upload};
use crate::rows::{Bagging, Chunks, Pooling};

/// A table's distinct rows, and their other form, which a model has on the GPU.
#[derive(Clone, Copy)]
pub struct Expansion<'a> {
    pub width: usize,
    pub distinct: usize,
    /// None if the model takes the distinct rows as they are.
    pub index: Option<&'a [u32]>,
    pub bags: Option<Bagging<'a>>,
    /// The model's rows, or their gradient.
    pub expanded: Span,
    pub stride: usize,
}

impl Expansion<'_> {
    fn rows(&self) -> usize {
        let Some(index) = self.index else { return self.distinct };
        let end = index.iter().max().map_or(0, |&highest| highest as usize + 1);
        assert!(end <= self.distinct, "the index is beyond the rows");
        self.bags.map_or(index.len(), |bags| bags.count(index))
    }
}

/// The values of a table's distinct rows.
pub enum Distinct<'a> {
    /// In pieces, which go straight into pinned memory.
    OnHost(Vec<&'a [f32]>),
    OnGpu(Span),
}

fn words(values: &[f32]) -> Cow<'_, [u32]> {
    bytemuck::cast_slice(values).into()
}

impl RowTasks {
    /// The twin of [`Executor::expand_into`](crate::Executor::expand_into) and
    /// [`Executor::pool`](crate::Executor::pool).
    pub fn expanding(stream: Stream, tables: &[(Distinct<'_>, Expansion<'_>)]) -> Result<Self> {
        let mut upload = Upload::default();
        let mut tasks = Vec::new();
        for (values, it) in tables {
            let source = match values {
                Distinct::OnGpu(span) => Memory::Given(*span),
                Distinct::OnHost(pieces) => {
                    let len: usize = pieces.iter().map(|piece| piece.len()).sum();
                    assert_eq!(len, it.distinct * it.width, "the pieces are not the rows");
                    Memory::Uploaded(upload.add(pieces.iter().map(|piece| words(piece))))
                }
            };
            let bags = it.index.and(it.bags);
            let offsets = bags.map(|bags| bags.offsets.iter().map(|&at| at as u32).collect());
            tasks.push(Task {
                source: (source, it.width),
                source_rows: it.distinct,
                width: it.width,
                offsets: offsets.map(|offsets| upload.add([offsets])),
                index: it.index.map(|index| upload.add([index.into()])),
                factors: bags.and_then(|bags| bags.weights).map(|all| upload.add([words(all)])),
                is_mean: bags.is_some_and(|bags| bags.pooling == Pooling::Mean),
                rows: it.rows(),
                out: (Memory::Given(it.expanded), it.stride),
            });
        }
        // SAFETY: `rows` has checked the index, the offsets and the weights.
        unsafe { upload.send(stream, &[tasks]) }
    }

    /// The twin of [`Executor::merge`](crate::Executor::merge). Each table has the span for its sums.
    pub fn merging(stream: Stream, tables: &[(Expansion<'_>, Span)]) -> Result<Self> {
        let mut upload = Upload::default();
        let [mut of_terms, mut of_chunks] = [Vec::new(), Vec::new()];
        for &(it, sums) in tables {
            let copy = Task {
                source: (Memory::Given(it.expanded), it.stride),
                source_rows: it.rows(),
                width: it.width,
                offsets: None,
                index: None,
                factors: None,
                is_mean: false,
                rows: it.distinct,
                out: (Memory::Given(sums), it.width),
            };
            let Some(index) = it.index else {
                of_terms.push(copy);
                continue;
            };
            let Chunks { index, owners } = Chunks::new(index, it.distinct);
            if owners.is_empty() {
                of_terms.push(sum_by_target(&mut upload, &index, it.bags, copy));
                continue;
            }
            let chunks = it.distinct + owners.len();
            let partial = (upload.scratch(chunks * it.width), it.width);
            let into_chunks = Task { rows: chunks, out: partial, ..copy };
            of_terms.push(sum_by_target(&mut upload, &index, it.bags, into_chunks));
            let owners: Vec<u32> = (0..it.distinct as u32).chain(owners).collect();
            let into_rows = Task { source: partial, source_rows: chunks, ..copy };
            of_chunks.push(sum_by_target(&mut upload, &owners, None, into_rows));
        }
        // SAFETY: each term is the number of an entry or a bag, and so of a row of its source.
        unsafe { upload.send(stream, &[of_terms, of_chunks]) }
    }
}

/// `task`, with the lists that add each entry's row of its source to that entry's target.
fn sum_by_target(
    upload: &mut Upload<'_>,
    targets: &[u32],
    bags: Option<Bagging<'_>>,
    task: Task,
) -> Task {
    let mut offsets = vec![0u32; task.rows + 1];
    for &row in targets {
        offsets[row as usize + 1] += 1;
    }
    for row in 0..task.rows {
        offsets[row + 1] += offsets[row];
    }
    let mut next = offsets.clone();
    let mut place_of = |entry: usize| {
        next[targets[entry] as usize] += 1;
        next[targets[entry] as usize] as usize - 1
    };
    let mut terms = vec![0; targets.len()];
    let mut factors = None;
    if let Some(Bagging { offsets: bags, weights, pooling }) = bags {
        let factors = factors.insert(vec![0; targets.len()]);
        for (bag, entries) in bags.windows(2).enumerate() {
            let divisor =
                if pooling == Pooling::Mean { (entries[1] - entries[0]) as f32 } else { 1.0 };
            for entry in entries[0]..entries[1] {
                let place = place_of(entry);
                let weight = weights.map_or(1.0, |weights| weights[entry]);
                terms[place] = bag as u32;
                factors[place] = (weight / divisor).to_bits();
            }
        }
    } else {
        for entry in 0..targets.len() {
            terms[place_of(entry)] = entry as u32;
        }
    }
    Task {
        offsets: Some(upload.add([offsets.into()])),
        index: Some(upload.add([terms.into()])),
        factors: factors.map(|factors| upload.add([factors.into()])),
        ..task
    }
}
