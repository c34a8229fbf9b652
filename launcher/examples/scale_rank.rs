//! One rank of the job that `benches/scale.py` measures. It communicates as training does, but
//! computes no model.
//!
//! ```text
//! scale_rank SOCKET sharded|gathered|none DENSE_WEIGHTS ROWS WIDTH ZIPF_EXPONENT SHARDS
//! ```
//!
//! It keeps only the ids that the first of `SHARDS` shards would own, so that one server can stand
//! for many.
//!
//! Once it has joined, it writes its rank and process id to the socket. For each line `STEPS IDS`
//! that comes back it takes that many steps, and answers with the number of distinct ids in them.
//! In between it is at rest, so the script can read every counter.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::Zipf;
use rowferry::{Dense, Job, Optimizer, Prefetch, Table};
use rowferry_kernels::dedupe;
use rowferry_pserver::shard_of;

/// How the gradients of rows travel.
enum Route {
    /// To the shards, along with the ids of the next step.
    Sharded(Table, Prefetch),
    /// To every rank, as if each held the whole table.
    Gathered { width: usize },
    /// Among the dense weights.
    None,
}

/// Returns how many distinct ids the step had.
fn step(job: &Job, dense: &mut Option<Dense>, route: &mut Route, next: &[u64]) -> Result<usize> {
    let mut step = job.step(1.0)?;
    if let Some(dense) = dense {
        step.dense(dense, |_, gradient| gradient.fill(1.0))?;
    }
    let distinct = match route {
        Route::Sharded(table, fetching) => {
            let rows = std::mem::replace(fetching, step.prefetch(table, next)?).wait()?;
            step.distinct_rows(&rows, |gradient| gradient.fill(1.0))?;
            rows.distinct_ids().len()
        }
        Route::Gathered { width } => {
            let ids: Vec<i64> = dedupe(next).0.into_iter().map(u64::cast_signed).collect();
            job.allgather(&ids)?;
            job.allgather(&vec![1f32; ids.len() * *width])?;
            ids.len()
        }
        Route::None => 0,
    };
    step.commit(0.0)?;
    Ok(distinct)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [socket, route, weights, rows, width, exponent, shards] = &arguments[..] else {
        bail!("this program is for benches/scale.py to start");
    };
    let width = width.parse()?;
    let zipf = Zipf::<f64>::new(rows.parse()?, exponent.parse()?)?;
    let shards = shards.parse()?;
    let job = Job::builder().cpu_only(true).init()?;
    let mut script = &UnixStream::connect(socket)?;
    writeln!(script, "{} {}", job.rank(), std::process::id())?;
    let mut orders = BufReader::new(script).lines().peekable();
    // Declaring the model is no part of what joining costs.
    orders.peek();

    let optimizer = Optimizer::adagrad(0.01);
    let mut dense = match weights.parse()? {
        0 => None,
        weights => Some(job.dense("dense", &vec![0.0; weights], optimizer)?),
    };
    let mut route = match route.as_str() {
        "sharded" => {
            let table = job.table("rows", width).optimizer(optimizer).build()?;
            let fetching = table.prefetch(&[])?;
            Route::Sharded(table, fetching)
        }
        "gathered" => Route::Gathered { width },
        "none" => Route::None,
        other => bail!("{other:?} is no route for rows"),
    };
    let mut last_order = String::new();
    let mut batches: Vec<Vec<u64>> = Vec::new();
    for order in orders {
        let order = order?;
        // The repeat of an order has the same batches, and so creates no rows.
        if order != last_order {
            let (steps, ids) = order.split_once(' ').context("expected STEPS IDS")?;
            let ids = ids.parse()?;
            let mut draws = SmallRng::seed_from_u64(job.rank() as u64).sample_iter(zipf);
            let is_kept = |&id: &u64| shard_of(id, shards) == 0;
            let batch = |_| draws.by_ref().take(ids).map(|id| id as u64).filter(is_kept).collect();
            batches = (0..steps.parse::<usize>()?).map(batch).collect();
            last_order = order;
        }
        let mut distinct = 0;
        for batch in &batches {
            distinct += step(&job, &mut dense, &mut route, batch)?;
        }
        job.flush()?;
        writeln!(script, "{distinct}")?;
    }
    Ok(job.finish()?)
}
