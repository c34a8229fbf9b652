//! The tasks of the kernel `sum_rows`, and all that they read from the host, in one upload.

use std::borrow::Cow;

use super::device::Stream;
use super::error::Result;
use super::memory::{Allocation, Span};
use super::pinned::Pinned;
use super::program::Kernel;
use crate::rows::strided_len;

/// In words of 32 bits, so that a thread can move four at once.
const ALIGNMENT: usize = 4;
const TASK_FIELDS: usize = 11;

/// Where some rows are. Places count words.
#[derive(Clone, Copy)]
pub(super) enum Memory {
    Uploaded(usize),
    Scratch(usize),
    Given(Span),
}

/// `Task` in `kernels.cu` says what these mean. Its lists are places in the upload.
pub(super) struct Task {
    pub source: (Memory, usize),
    pub source_rows: usize,
    pub width: usize,
    pub offsets: Option<usize>,
    pub index: Option<usize>,
    pub factors: Option<usize>,
    pub is_mean: bool,
    pub rows: usize,
    pub out: (Memory, usize),
}

#[derive(Default)]
pub(super) struct Upload<'a> {
    parts: Vec<(usize, Cow<'a, [u32]>)>,
    words: usize,
    scratch_words: usize,
}

impl<'a> Upload<'a> {
    /// Returns the place of these parts, which lie one after another.
    pub(super) fn add(&mut self, parts: impl IntoIterator<Item = Cow<'a, [u32]>>) -> usize {
        let start = self.words;
        for part in parts {
            self.words += part.len();
            self.parts.push((self.words - part.len(), part));
        }
        self.words = self.words.next_multiple_of(ALIGNMENT);
        start
    }

    pub(super) fn scratch(&mut self, words: usize) -> Memory {
        let start = self.scratch_words;
        self.scratch_words += words.next_multiple_of(ALIGNMENT);
        Memory::Scratch(start)
    }

    /// Queues the upload. Each of `stages` starts when the one before it is done.
    ///
    /// # Safety
    /// Each task's lists must be in this upload, as long as it needs them, and within its source.
    pub(super) unsafe fn send(self, stream: Stream, stages: &[Vec<Task>]) -> Result<RowTasks> {
        let task_words = 2 * TASK_FIELDS * stages.iter().map(Vec::len).sum::<usize>();
        let sent_words = (self.words + task_words).next_multiple_of(ALIGNMENT);
        let memory = Allocation::new(stream, 4 * (sent_words + self.scratch_words))?;
        let address_of = |place: usize| memory.span().address() + 4 * place as u64;
        let locate = |(memory, stride): (Memory, usize), rows, width| match memory {
            Memory::Uploaded(place) => address_of(place),
            Memory::Scratch(place) => address_of(sent_words + place),
            Memory::Given(span) => {
                assert!(span.bytes() >= 4 * strided_len(rows, width, stride), "rows are missing");
                span.address()
            }
        };

        let mut described = Vec::<[u64; TASK_FIELDS]>::new();
        let mut launches = Vec::new();
        for tasks in stages.iter().flat_map(|stage| stage.chunks(u16::MAX.into())) {
            let first = address_of(self.words + 2 * TASK_FIELDS * described.len());
            let mut items = 0;
            for task in tasks {
                let source = locate(task.source, task.source_rows, task.width);
                let out = locate(task.out, task.rows, task.width);
                let sizes = [task.source.1, task.width, task.out.1].map(|size| size as u64);
                let is_aligned = (source | out).is_multiple_of(16)
                    && sizes.iter().all(|size| size.is_multiple_of(4));
                let step = if is_aligned { 4 } else { 1 };
                items = items.max(task.rows * task.width / step);
                let [source_stride, width, out_stride] = sizes;
                let [offsets, index, factors] =
                    [task.offsets, task.index, task.factors].map(|at| at.map_or(0, address_of));
                described.push([
                    source,
                    source_stride,
                    width,
                    step as u64,
                    offsets,
                    index,
                    factors,
                    task.is_mean.into(),
                    task.rows as u64,
                    out,
                    out_stride,
                ]);
            }
            launches.push(Launch { first, tasks: tasks.len() as u16, items });
        }

        let mut staged = Pinned::new(stream, 4 * sent_words)?;
        let words: &mut [u32] = bytemuck::cast_slice_mut(&mut staged);
        for (place, part) in &self.parts {
            words[*place..][..part.len()].copy_from_slice(part);
        }
        words[self.words..][..task_words].copy_from_slice(bytemuck::cast_slice(&described));
        staged.send(&[memory.span().slice(0..4 * sent_words)])?;
        Ok(RowTasks { memory, launches })
    }
}

struct Launch {
    first: u64,
    tasks: u16,
    items: usize,
}

/// Work on the rows of any number of tables, with all its inputs on their way to the GPU.
pub struct RowTasks {
    memory: Allocation,
    launches: Vec<Launch>,
}

impl RowTasks {
    /// Queues the work.
    pub fn run(&self) -> Result<()> {
        let stream = self.memory.span().stream();
        for &Launch { first, tasks, items } in &self.launches {
            // SAFETY: `send` has checked the spans, and its caller the lists.
            unsafe { stream.launch(Kernel::SumRows, items, tasks, &mut [first])? };
        }
        Ok(())
    }
}
