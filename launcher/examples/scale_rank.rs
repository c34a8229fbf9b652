//! One rank of the job that `benches/scale.py` measures. It communicates as training does, but
//! computes no model.
//!
//! ```text
//! scale_rank SOCKET sharded|gathered|none DENSE_WEIGHTS ROWS WIDTH ZIPF_EXPONENT
//! ```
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
fn step(job: &Job, dense: &mut Dense, route: &mut Route, next: &[u64]) -> Result<usize> {
    let mut step = job.step(1.0)?;
    step.dense(dense, |_, gradient| gradient.fill(1.0))?;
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
    let [socket, route, weights, rows, width, exponent] = &arguments[..] else {
        bail!("this program is for benches/scale.py to start");
    };
    let (width, zipf) = (width.parse()?, Zipf::<f64>::new(rows.parse()?, exponent.parse()?)?);
    let job = Job::builder().cpu_only(true).init()?;
    let mut script = &UnixStream::connect(socket)?;
    writeln!(script, "{} {}", job.rank(), std::process::id())?;
    let mut orders = BufReader::new(script).lines().peekable();
    // Declaring the model is no part of what joining costs.
    orders.peek();

    let optimizer = Optimizer::adagrad(0.01);
    let mut dense = job.dense("dense", &vec![0.0; weights.parse()?], optimizer)?;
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
    for order in orders {
        let order = order?;
        let (steps, ids) = order.split_once(' ').context("expected STEPS IDS")?;
        // Every order draws the same batches, so the repeat of one creates no rows.
        let (mut random, mut distinct) = (SmallRng::seed_from_u64(job.rank() as u64), 0);
        for _ in 0..steps.parse::<usize>()? {
            let batch: Vec<u64> = (0..ids.parse()?).map(|_| random.sample(zipf) as u64).collect();
            distinct += step(&job, &mut dense, &mut route, &batch)?;
        }
        job.flush()?;
        writeln!(script, "{distinct}")?;
    }
    Ok(job.finish()?)
}
