//! When work is worth sharing with rayon's current pool.

/// Less than this many output values takes about as long as waking a thread.
const LEAST_VALUES_PER_TASK: usize = 1 << 16;

/// The rows to give each task, or `None` if the calling thread should do all of the work.
pub(crate) fn rows_per_task(rows: usize, width: usize) -> Option<usize> {
    let most_tasks = rows * width / LEAST_VALUES_PER_TASK;
    // Outside a pool, rayon would start its global one, which ignores the job's thread budget.
    if most_tasks < 2 || rayon::current_thread_index().is_none() || rayon::current_num_threads() < 2
    {
        return None;
    }
    // Spare tasks let the others take over from a thread that loses its core.
    let tasks = most_tasks.min(4 * rayon::current_num_threads());
    // Sixteen rows of f32 are whole cache lines, and whole vectors.
    Some(rows.div_ceil(tasks).next_multiple_of(16))
}

/// Calls `task(first_row, rows)` on runs of rows that together make up `out`.
pub(crate) fn for_row_runs(out: &mut [f32], width: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
    use rayon::prelude::*;

    if out.is_empty() {
        return;
    }
    match rows_per_task(out.len() / width, width) {
        None => task(0, out),
        Some(rows) => out
            .par_chunks_mut(rows * width)
            .enumerate()
            .for_each(|(run, out)| task(run * rows, out)),
    }
}
