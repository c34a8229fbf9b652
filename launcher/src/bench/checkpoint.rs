//! `rowferry bench checkpoint`: a save and a load, each beside plain I/O of as many bytes.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rowferry::{Job, Optimizer, Table};
use rustix::fs::{Advice, fadvise};
use serde::Serialize;

use crate::arguments::BenchCheckpoint;
use crate::print_as;

const WIDTH: usize = 16;
/// Weights and Adagrad's state.
const ROW_BYTES: u64 = 2 * 4 * WIDTH as u64;
const ROWS_PER_STEP: usize = 1 << 16;

#[derive(Serialize)]
struct Measurement {
    rows: u64,
    bytes: u64,
    plain_write_s: f64,
    save_s: f64,
    plain_read_s: f64,
    load_s: f64,
    /// How far the peak of resident memory rose above the filled table's, as a share of it.
    save_extra_memory: f64,
    load_extra_memory: f64,
    /// After 1% of the rows have changed.
    increment_bytes: u64,
    increment_s: f64,
}

pub(super) fn run(arguments: &BenchCheckpoint) -> Result<u8> {
    let folder = tempfile::tempdir_in(&arguments.dir);
    let folder = folder.with_context(|| format!("cannot write in {}", arguments.dir.display()))?;
    let job = Job::init()?;
    ensure!(job.size() == 1, "this benchmark is one process; start it with no launcher");
    let found = measure(&job, folder.path(), arguments.size.as_u64().div_ceil(ROW_BYTES))?;
    job.finish()?;
    print_as(arguments.json, &found, in_words(&found)).map(|()| 0)
}

fn update(job: &Job, table: &Table, ids: impl Iterator<Item = u64>) -> Result<()> {
    let mut ids = ids.map(|id| id.wrapping_mul(0x9e37_79b9_7f4a_7c15)).peekable();
    while ids.peek().is_some() {
        let rows = table.prefetch(&ids.by_ref().take(ROWS_PER_STEP).collect::<Vec<_>>())?.wait()?;
        let mut step = job.step(1.0)?;
        step.rows(&rows, rows.distinct_values())?;
        step.commit(0.0)?;
    }
    Ok(job.flush()?)
}

/// The seconds that `work` takes, and how far above `resident` it drives the memory.
fn timed<T>(resident: f64, work: impl FnOnce() -> Result<T>) -> Result<(f64, f64)> {
    fs::write("/proc/self/clear_refs", "5").context("cannot reset the peak of memory")?;
    let start = Instant::now();
    let _kept = work()?;
    Ok((start.elapsed().as_secs_f64(), (memory("VmHWM:")? / resident - 1.0).max(0.0)))
}

fn memory(field: &str) -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let found = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(found.context("the kernel does not tell this process's memory")?.trim().parse()?)
}

/// Drops the files of a folder from the page cache, and returns their size.
fn uncache(folder: &Path) -> Result<u64> {
    let mut bytes = 0;
    for entry in fs::read_dir(folder)? {
        let file = File::open(entry?.path())?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
        bytes += file.metadata()?.len();
    }
    Ok(bytes)
}

fn measure(job: &Job, folder: &Path, rows: u64) -> Result<Measurement> {
    let table = job.table("bench", WIDTH).optimizer(Optimizer::adagrad(0.01)).build()?;
    update(job, &table, 0..rows)?;
    let summary = table.summary()?;
    let resident = memory("VmRSS:")?;
    let mut checkpoints = job.checkpoints(folder.join("out")).open()?;
    let saved = |number: u64| uncache(&folder.join(format!("out/checkpoint-{number:06}")));

    let (save_s, save_extra_memory) = timed(resident, || Ok(checkpoints.save(1, &[], b"")?))?;
    let bytes = saved(1)?;
    let plain = folder.join("plain");
    let block: Vec<u8> =
        (0..1u32 << 20).map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8).collect();
    let (plain_write_s, _) = timed(resident, || {
        let mut file = File::create(&plain)?;
        for start in (0..bytes).step_by(block.len()) {
            file.write_all(&block[..block.len().min((bytes - start) as usize)])?;
        }
        Ok(file.sync_all()?)
    })?;
    fadvise(File::open(&plain)?, 0, None, Advice::DontNeed)?;
    let (plain_read_s, _) = timed(resident, || {
        let mut fresh = Vec::with_capacity(bytes as usize);
        File::open(&plain)?.read_to_end(&mut fresh)?;
        Ok(fresh)
    })?;
    fs::remove_file(&plain)?;
    let (load_s, load_extra_memory) = timed(resident, || Ok(checkpoints.load(&mut [])?))?;
    ensure!(table.summary()? == summary, "the loaded table differs; please report this");

    checkpoints.save(2, &[], b"")?;
    update(job, &table, (0..rows).step_by(100))?;
    let (increment_s, _) = timed(resident, || Ok(checkpoints.save(3, &[], b"")?))?;
    Ok(Measurement {
        rows,
        bytes,
        plain_write_s,
        save_s,
        plain_read_s,
        load_s,
        save_extra_memory,
        load_extra_memory,
        increment_bytes: saved(3)?,
        increment_s,
    })
}

fn in_words(found: &Measurement) -> String {
    let line = |what: &str, seconds: f64, plain: f64, extra: f64| {
        let ratio = seconds / plain;
        let percent = 100.0 * extra;
        format!(
            "{what}: {seconds:.2} s, {ratio:.2}× plain I/O ({plain:.2} s), {percent:.1}% more memory"
        )
    };
    format!(
        "{} rows, {} bytes\n{}\n{}\nafter 1% of the rows changed: {:.2}% of the bytes, in {:.2} s",
        found.rows,
        found.bytes,
        line("save", found.save_s, found.plain_write_s, found.save_extra_memory),
        line("load", found.load_s, found.plain_read_s, found.load_extra_memory),
        100.0 * found.increment_bytes as f64 / found.bytes as f64,
        found.increment_s
    )
}
