//! A running server's table has one writer, and its rows are never replaced by accident.

use std::path::Path;

use rowferry::{Job, Reader, Result};
use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use crate::serve::{Fleet, increment, table};
use crate::support::{Finished, Running, rowferry, run};
use crate::train::Log;

/// Two servers that may save below the folder.
fn servers_with_root() -> (Fleet, TempDir) {
    let root = TempDir::new().unwrap();
    let flags = format!("--checkpoint-root {}", root.path().display());
    (Fleet::start(&[&flags, &flags]), root)
}

fn train(log: &Log, fleet: &Fleet, flags: &str) -> Finished {
    run(&mut rowferry(&format!("{} --model fm {} {flags}", log.arguments(), fleet.flags())))
}

fn row_7(fleet: &Fleet) -> f32 {
    Reader::connect(&fleet.servers()).unwrap().lookup("w", &[7]).unwrap()[0]
}

#[test]
fn a_new_run_needs_a_table_of_its_own_and_gets_the_same_model_there() {
    let (fleet, root) = servers_with_root();
    let log = Log::of_24_steps();
    let first = train(&log, &fleet, "").json().remove(0);
    let out = root.path().join("out");
    for flags in ["-n 2".to_owned(), format!("--out {} --resume", out.display())] {
        let rows = format!("already has {} rows", first["rows"]);
        train(&log, &fleet, &flags).failed_with(&[&rows, "--table", "tables drop"]);
    }
    let second =
        train(&log, &fleet, &format!("--table b --out {}", out.display())).json().remove(0);
    assert_eq!(second["digest"], first["digest"]);
    assert_eq!(run(rowferry("eval --json").arg(&out).arg(log.path())).json().len(), 1);

    let listed = fleet.tables("list --json").json();
    let facts =
        |table: usize| ["name", "rows", "steps", "saved_in"].map(|it| listed[table][it].clone());
    let saved = out.canonicalize().unwrap().join("checkpoint-000002");
    assert_eq!(
        serde_json::json!([facts(0), facts(1)]),
        serde_json::json!([
            ["b", first["rows"], 24, saved],
            ["embeddings", first["rows"], 24, null],
        ])
    );
    fleet.tables("drop embeddings c").failed_with(&["no table \"c\""]);
    assert!(
        fleet.tables("drop embeddings").succeeded().stdout.contains(&first["rows"].to_string())
    );
    assert!(!fleet.metrics(1).contains("embeddings"));
    assert_eq!(train(&log, &fleet, "").json()[0]["digest"], first["digest"]);
    let said = fleet.stop(Signal::TERM).remove(0).stderr;
    assert!(said.contains("dropped a table") && said.contains("saved a table"), "{said}");
}

#[test]
fn a_live_job_keeps_its_table_and_the_run_of_a_killed_one_takes_it_back() {
    let (fleet, root) = servers_with_root();
    let log = Log::new();
    let out = format!("--batch 16 --no-valid --out {}", root.path().join("out").display());
    let endless = log.arguments().replace("--epochs 3", "--epochs 100000");
    let mut endless = rowferry(&format!("{endless} --model fm {} {out}", fleet.flags()));
    let live = Running::start(&mut endless);
    while fleet.tables("list --json").json().first().is_none_or(|table| table["steps"] == 0) {
        assert!(live.is_alive());
    }
    let holder = format!("in use by the job of process {} (rowferry)", live.pid().as_raw_pid());
    assert!(fleet.tables("list").succeeded().stdout.contains(&holder));
    train(&log, &fleet, "-n 2").failed_with(&[&holder]);
    fleet.tables("drop embeddings").failed_with(&[&holder]);
    fleet.tables(&format!("save {}", root.path().join("copy").display())).failed_with(&[&holder]);

    kill_process(live.pid(), Signal::KILL).unwrap();
    live.finish();
    let resumed = train(&log, &fleet, &format!("{out} --resume")).json().remove(0);
    assert_eq!(resumed["digest"], log.train("--model fm --batch 16 --no-valid")["digest"]);
}

#[test]
fn jobs_share_a_frozen_table_and_nobody_changes_it_under_another() {
    let (fleet, root) = servers_with_root();
    let first = fleet.job();
    let second = fleet.job();
    let one = first.table("w", 1).build().unwrap();
    one.set(&[7], &[3.0]).unwrap();
    first.checkpoints(root.path().join("out")).open().unwrap().save(0, &[], b"").unwrap();
    let other = second.table("w", 1).build().unwrap();
    let mut saved = first.checkpoints(root.path().join("out")).read_only(true).open().unwrap();
    for refused in [other.set(&[7], &[4.0]), other.delete(&[7]), saved.load(&mut []).map(drop)] {
        assert!(refused.unwrap_err().to_string().contains("in use by"));
    }
    assert_eq!(other.prefetch(&[7]).unwrap().wait().unwrap().expand(), [3.0]);
    first.finish().unwrap();
    fleet.tables("drop w").failed_with(&["in use by"]);
    other.set(&[7], &[4.0]).unwrap();
    assert_eq!(row_7(&fleet), 4.0);
}

#[test]
fn a_job_that_finishes_without_saving_keeps_what_it_made_of_a_shared_model() {
    let (fleet, root) = servers_with_root();
    let base = root.path().join("base");
    resume(Job::init().unwrap(), &base, 5).unwrap();
    let tune = |has_finished: bool| -> Result<()> {
        let job = fleet.job();
        let table = table(&job, "w", 1)?;
        job.checkpoints(&base).resume(true).read_only(true).open()?.load(&mut [])?;
        increment(&job, &table, &[7])?;
        if has_finished { job.finish() } else { Ok(()) }
    };
    // The second is a restart of the first.
    tune(false).and_then(|()| tune(true)).unwrap();
    assert!(tune(true).unwrap_err().to_string().contains("in no checkpoint"));
    assert_eq!(row_7(&fleet), 6.0);
}

/// One job, which loads `folder` if it can, saves there after `saved` steps, and takes one more.
fn resume(job: Job, folder: &Path, saved: usize) -> Result<()> {
    let mut checkpoints = job.checkpoints(folder).resume(true).open()?;
    let table = table(&job, "w", 1)?;
    checkpoints.load(&mut [])?;
    (0..saved).try_for_each(|_| increment(&job, &table, &[7, 8]))?;
    checkpoints.save(0, &[], b"")?;
    increment(&job, &table, &[7, 8])?;
    job.finish()
}

#[test]
fn a_load_replaces_only_rows_of_its_own_run_or_rows_that_a_checkpoint_has() {
    let (fleet, root) = servers_with_root();
    let [own, other, copy] = ["own", "other", "copy"].map(|name| root.path().join(name));
    resume(Job::init().unwrap(), &other, 50).unwrap();
    for _ in 0..3 {
        resume(fleet.job(), &own, 2).unwrap();
    }
    let assert_refused = |folder: &Path, row: f32| {
        let error = resume(fleet.job(), folder, 0).unwrap_err().to_string();
        assert!(error.contains("another run that are in no checkpoint"), "{error}");
        assert_eq!(row_7(&fleet), row);
    };
    assert_refused(&other, 7.0);

    // Once a job without checkpoints has trained on, the rows are no longer the run's.
    let job = fleet.job();
    increment(&job, &table(&job, "w", 1).unwrap(), &[7]).and_then(|()| job.finish()).unwrap();
    assert_refused(&own, 8.0);
    let save = || fleet.tables(&format!("save {}", copy.display()));
    save().succeeded();
    save().failed_with(&["save to a new folder"]);
    // Another run's checkpoint at the same path does not have the rows.
    std::fs::remove_dir_all(&copy).unwrap();
    resume(Job::init().unwrap(), &copy, 1).unwrap();
    assert_refused(&other, 8.0);
    std::fs::remove_dir_all(&copy).unwrap();

    save().succeeded();
    resume(fleet.job(), &other, 0).unwrap();
    assert_eq!(row_7(&fleet), 51.0);
    let job = Job::init().unwrap();
    let kept = table(&job, "w", 1).unwrap();
    job.checkpoints(&copy).read_only(true).open().unwrap().load(&mut []).unwrap();
    assert_eq!(kept.prefetch(&[7, 8]).unwrap().wait().unwrap().expand(), [8.0, 7.0]);
    assert!(fleet.stop(Signal::TERM)[0].stderr.contains("loaded a table"));
}

#[test]
fn init_takes_a_table_that_is_empty_or_has_just_the_rows_of_its_model() {
    let (fleet, root) = servers_with_root();
    let log = Log::new();
    let model = root.path().join("model");
    train(&log, &fleet, &format!("--out {}", model.display())).succeeded();
    let init = format!("--init {}", model.display());
    let expected = log.train(&init)["digest"].take();
    assert_eq!(train(&log, &fleet, &init).json()[0]["digest"], expected);
    train(&log, &fleet, &init).failed_with(&["already has"]);
    assert_eq!(train(&log, &fleet, &format!("{init} --table b")).json()[0]["digest"], expected);
}
