//! `rowferry bench rows`: pull rows, then push gradients for Adagrad.
//!
//! A step dedupes its ids, pulls the rows, expands them to all ids, merges as many gradients, pushes
//! them and waits for the commit. Nothing is fetched ahead, but a table that spills hears of the
//! next batch.

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::{StandardNormal, Zipf};
use rowferry::{Initializer, Job, Optimizer, ReduceOp, Table, WhenFull};
use serde::Serialize;

use super::median;
use crate::arguments::BenchRows;
use crate::rank::{is_launcher, on_every_rank};
use crate::{Invocation, print_as};

const IDS_PER_STEP: usize = 4096 * 26;
const ZIPF_EXPONENT: f64 = 1.05;
/// About as many as a step has distinct ids.
const NEW_ROWS_PER_STEP: usize = 40_000;
/// A prime above any number of rows, so that multiplying by it permutes them.
const SCATTER: u64 = 2_654_435_761;

#[derive(Serialize)]
struct Measurement {
    /// The median, on the slowest worker.
    step_ms: f64,
    /// Over all workers.
    ids_per_s: f64,
    /// While the table is filled, by steps that have only new ids.
    created_rows_per_s: f64,
    longest_creating_step_ms: f64,
    distinct_ids: usize,
    rows: usize,
    dim: usize,
    workers: usize,
    servers: usize,
    #[serde(flatten)]
    spilling: Option<Spilling>,
    #[serde(flatten)]
    saving: Option<Saving>,
}

/// Over the timed steps.
#[derive(Serialize)]
struct Spilling {
    hit_rate: f64,
    misses_per_s: f64,
    file_bytes: u64,
    memory_bytes: u64,
}

#[derive(Serialize)]
struct Saving {
    save_s: f64,
    load_s: f64,
}

pub(super) fn run(arguments: &BenchRows, invocation: &Invocation) -> Result<u8> {
    let mut flags = arguments.job.clone();
    if flags.connect.is_empty() && is_launcher(&flags).unwrap_or(false) {
        flags.servers.get_or_insert(1);
    }
    on_every_rank(flags, 1, invocation, |job| {
        let found = measure(job, arguments)?;
        if job.rank() == 0 {
            print_as(arguments.json, &found, in_words(&found))?;
        }
        Ok(())
    })
}

/// Returns the milliseconds that it took, and the number of distinct ids.
fn step(
    job: &Job,
    table: &Table,
    ids: &[u64],
    next: &[u64],
    gradients: &[f32],
) -> Result<(f64, usize)> {
    let start = Instant::now();
    let fetching = table.prefetch(ids)?;
    table.look_ahead(next)?;
    let rows = fetching.wait()?;
    black_box(rows.expand());
    let mut step = job.step(1.0)?;
    step.rows(&rows, &gradients[..ids.len() * table.width()])?;
    step.commit(0.0)?;
    job.flush()?;
    Ok((start.elapsed().as_secs_f64() * 1e3, rows.distinct_ids().len()))
}

fn measure(job: &Job, arguments: &BenchRows) -> Result<Measurement> {
    let BenchRows { dim, rows, steps, warm_up, bounded, uniform, .. } = *arguments;
    let table = job.table(&format!("bench-{dim}"), dim).initializer(Initializer::constant(0.0));
    let table = if bounded { table.height(rows as u64) } else { table };
    let table = match arguments.memory.cap() {
        Some((bytes, dir)) => table.max_memory(bytes, WhenFull::Spill).spill_dir(dir),
        None => table,
    };
    let table = table.optimizer(Optimizer::adagrad(0.01).eps(1e-8)).build()?;
    let mut random = SmallRng::seed_from_u64(job.rank() as u64);
    let gradients: Vec<f32> =
        (0..IDS_PER_STEP * dim).map(|_| random.sample(StandardNormal)).collect();

    let mut creating = Vec::new();
    for first in (0..rows).step_by(NEW_ROWS_PER_STEP) {
        let own = (first..rows.min(first + NEW_ROWS_PER_STEP)).skip(job.rank()).step_by(job.size());
        let ids: Vec<u64> = own.map(|id| id as u64).collect();
        creating.push(step(job, &table, &ids, &[], &gradients)?.0);
    }

    let zipf = Zipf::new(rows as f64, ZIPF_EXPONENT)?;
    let mut draw = || match uniform {
        true => random.random_range(0..rows as u64),
        false => random.sample(zipf) as u64 * SCATTER % rows as u64,
    };
    let mut batch = |_| (0..IDS_PER_STEP).map(|_| draw()).collect();
    let batches: Vec<Vec<u64>> = (0..warm_up + steps + 1).map(&mut batch).collect();
    let before = table.prefetch(&batches[0])?.wait()?.expand();
    job.barrier()?;
    let run = |batches: &[Vec<u64>]| {
        let step = |pair: &[Vec<u64>]| step(job, &table, &pair[0], &pair[1], &gradients);
        batches.windows(2).map(step).collect::<Result<(Vec<f64>, Vec<usize>)>>()
    };
    run(&batches[..=warm_up])?;
    let (used_before, start) = (table.disk_usage()?, Instant::now());
    let (mut times, distinct) = run(&batches[warm_up..])?;
    let spilling = table.disk_usage()?.zip(used_before).map(|(used, before)| {
        let misses = (used.misses - before.misses) as f64;
        Spilling {
            hit_rate: 1.0 - misses / (used.lookups - before.lookups) as f64,
            misses_per_s: (misses / start.elapsed().as_secs_f64()).round(),
            file_bytes: used.file_bytes,
            memory_bytes: used.memory_bytes,
        }
    });
    let after = table.prefetch(&batches[0])?.wait()?;
    let have_changed = after.iter().zip(before.chunks(dim)).all(|(new, old)| dim < 4 || new != old);
    ensure!(have_changed, "rows were not updated");

    job.allreduce(&mut times, ReduceOp::Max)?;
    let step_ms = median(&mut times);
    Ok(Measurement {
        step_ms: (step_ms * 100.0).round() / 100.0,
        ids_per_s: ((IDS_PER_STEP * job.size()) as f64 / step_ms * 1e3).round(),
        created_rows_per_s: (rows as f64 / creating.iter().sum::<f64>() * 1e3).round(),
        longest_creating_step_ms: creating.into_iter().fold(0.0, f64::max).ceil(),
        distinct_ids: distinct.iter().sum::<usize>() / distinct.len(),
        rows,
        dim,
        workers: job.size(),
        servers: job.plan().servers(),
        spilling,
        saving: arguments
            .checkpoint
            .as_deref()
            .map(|folder| save_and_load(job, &table, folder, &batches[0]))
            .transpose()?,
    })
}

fn save_and_load(job: &Job, table: &Table, folder: &Path, ids: &[u64]) -> Result<Saving> {
    let mut checkpoints = job.checkpoints(folder).open()?;
    let before = table.prefetch(ids)?.wait()?.expand();
    let start = Instant::now();
    checkpoints.save(1, &[], b"")?;
    let saved = Instant::now();
    checkpoints.load(&mut [])?;
    let load_s = saved.elapsed().as_secs_f64();
    ensure!(table.prefetch(ids)?.wait()?.expand() == before, "the loaded rows differ");
    Ok(Saving { save_s: (saved - start).as_secs_f64(), load_s })
}

fn in_words(found: &Measurement) -> String {
    let Measurement { step_ms, ids_per_s, distinct_ids, rows, dim, .. } = found;
    let mut text = format!(
        "{rows} rows of width {dim}: created at {} rows/s, longest step {} ms\n\
         {IDS_PER_STEP} ids a worker, {distinct_ids} distinct: {step_ms} ms a step, {ids_per_s} ids/s",
        found.created_rows_per_s, found.longest_creating_step_ms
    );
    if let Some(Spilling { hit_rate, misses_per_s, .. }) = found.spilling {
        text += &format!(
            "\n{:.1}% of the rows were in memory; {misses_per_s} came from the disk a second",
            100.0 * hit_rate
        );
    }
    if let Some(Saving { save_s, load_s }) = found.saving {
        text += &format!("\nsaved in {save_s:.1} s, and loaded in {load_s:.1} s");
    }
    text
}
