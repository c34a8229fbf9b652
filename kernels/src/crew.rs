//! Threads that share one pass over rows.
//!
//! Such a pass waits for memory, and each core can wait for only so many lines at a time. The
//! calling thread works too, and takes on nothing else meanwhile, so it may hold a lock.

use std::io;
use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::rows::{ABSENT, gather};
use crate::simd::{Fresh, build_in_parts};

/// Rows are handled about this many values at a time, so that each pass over a block finds in the
/// cache what the pass before it touched.
const BLOCK_VALUES: usize = 1 << 14;
/// Fewer values than this take about as long as waking a thread.
const LEAST_VALUES_PER_THREAD: usize = 1 << 16;
/// In [`Crew::by_target`] every thread reads the whole index, so more would gain little.
const MOST_TARGET_RANGES: usize = 8;
const SAMPLES: usize = 256;

/// The rows of `width` values that make one block.
pub fn block_rows(width: usize) -> usize {
    BLOCK_VALUES.div_ceil(width)
}

/// The calling thread and its helpers. Results never depend on their number.
pub struct Crew {
    helpers: Option<rayon::ThreadPool>,
}

impl Crew {
    /// The calling thread alone.
    pub const ALONE: Self = Self { helpers: None };

    /// A crew of `threads`, the caller included.
    pub fn new(threads: usize) -> io::Result<Self> {
        let builder = rayon::ThreadPoolBuilder::new().thread_name(|_| "rf-crew".to_owned());
        let helpers = (threads > 1).then(|| builder.num_threads(threads - 1).build());
        Ok(Self { helpers: helpers.transpose().map_err(io::Error::other)? })
    }

    /// The number of threads, the caller included.
    pub fn threads(&self) -> usize {
        1 + self.helpers.as_ref().map_or(0, rayon::ThreadPool::current_num_threads)
    }

    fn threads_for(&self, values: usize) -> usize {
        self.threads().min(values / LEAST_VALUES_PER_THREAD).max(1)
    }

    /// Calls `work` on each of `tasks`, which together go through about `values`.
    pub fn for_each<T>(
        &self,
        values: usize,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        let threads = self.threads_for(values);
        let Some(helpers) = self.helpers.as_ref().filter(|_| threads > 1) else {
            return tasks.for_each(work);
        };
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        let drain = || std::iter::from_fn(next).for_each(&work);
        helpers.in_place_scope(|scope| {
            (1..threads).for_each(|_| scope.spawn(|_| drain()));
            drain();
        });
    }

    /// Like `for_each`, but starts no more tasks after one has failed.
    pub fn try_for_each<T>(
        &self,
        values: usize,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let failure = OnceLock::new();
        self.for_each(values, tasks.take_while(|_| failure.get().is_none()), |task| {
            let _ = work(task).map_err(|error| failure.set(error));
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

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

    /// A new array of `rows` rows of zeros.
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
        let (mut rest, block) = (out, block_rows(width));
        let ranges = even_ranges(index, threads, (rest.len() / stride) as u32).into_iter();
        let tasks = ranges.map(|range| {
            let out = rest.split_off_mut(..range.len() * stride);
            (range, out.expect("the ranges cover `out` once"))
        });
        self.for_each(values.len(), tasks, |(range, out)| {
            let (mut sources, mut targets) = (vec![0; block], vec![0; block]);
            let (mut picked, mut count) = (vec![0.0; block * width], 0);
            for (source, &target) in index.iter().enumerate() {
                // Writing every entry and keeping some spares a branch that cannot be predicted.
                (sources[count], targets[count]) =
                    (source as u32, target.wrapping_sub(range.start));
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
