//! Rows beyond a memory cap live on a disk, and no result changes.

use std::time::Duration;

use rowferry::{ErrorKind, Job, Optimizer, Result, WhenFull};
use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use crate::serve::Fleet;
use crate::support::{Running, command, rowferry, run, skip_unavailable, with_rowferry};
use crate::train::Log;

/// The table then takes about 700 KB.
const WIDE: &str = "--model fm --dim 255";

fn spilling(dir: &TempDir) -> String {
    format!("--max-memory 200KB --when-full spill --spill-dir {}", dir.path().display())
}

#[test]
fn train_gives_the_digest_and_the_scores_of_a_run_in_memory() {
    let (log, dir, out) = (Log::new(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let spill = spilling(&dir);
    for flags in ["", "-n 2 --min-count 2 --max-age 30", "-n 2 --servers 1"] {
        let flags = format!("{WIDE} --batch 32 {flags}");
        let (expected, found) = (log.train(&flags), log.train(&format!("{flags} {spill}")));
        assert_eq!((&found["digest"], &found["auc"]), (&expected["digest"], &expected["auc"]));
        assert!(
            expected["disk"].is_null() && found["disk"]["misses"].as_u64() > Some(0),
            "{found}"
        );
    }
    run(&mut log.saving_to(out.path(), &format!("{WIDE} {spill}"))).succeeded();
    let page = std::fs::read_to_string(out.path().join("report.html")).unwrap();
    assert!(page.contains("found their row in memory"));
    for verb in ["predict", "eval"] {
        let words = format!("{verb} {} {}", out.path().display(), log.path().display());
        let within = format!("{words} --max-memory 50KB --spill-dir {}", dir.path().display());
        let [free, capped] = [words, within].map(|it| run(&mut rowferry(&it)).succeeded().stdout);
        assert_eq!(capped, free);
    }
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_killed_run_resumes_to_the_same_bits_with_other_shards_or_in_memory() {
    let (log, dir) = (Log::of_24_steps(), TempDir::new().unwrap());
    let train = log.arguments().replace("--epochs 3", "--epochs 40");
    let train = format!("{train} {WIDE} --checkpoint-every 3");
    let unbroken = TempDir::new().unwrap();
    let expected =
        run(&mut rowferry(&format!("{train} --out {}", unbroken.path().display()))).json();
    for later in [format!("{} --servers 3", spilling(&dir)), String::new()] {
        let out = TempDir::new().unwrap();
        let train = format!("{train} --out {}", out.path().display());
        let job = Running::start(&mut rowferry(&format!("{train} {}", spilling(&dir))));
        job.wait_for("epoch 3");
        kill_process(job.pid(), Signal::KILL).unwrap();
        job.finish_within(Duration::from_secs(10));
        let resumed = run(&mut rowferry(&format!("{train} --resume {later}")));
        assert!(resumed.stderr.contains("resuming after"), "{resumed:#?}");
        assert_eq!(resumed.json()[0]["digest"], expected[0]["digest"]);
    }
}

#[test]
fn a_full_disk_ends_the_run_and_its_last_checkpoint_goes_on_elsewhere() {
    if run(&mut command("unshare --mount true")).code != Some(0) {
        return skip_unavailable("mounting a small file system needs root");
    }
    let (log, dir) = (Log::new(), TempDir::new().unwrap());
    let [out, unbroken] = [(); 2].map(|()| TempDir::new().unwrap());
    let train = format!("{WIDE} -n 2 --batch 16 --checkpoint-every 2");
    let mut shell = command("unshare --mount sh -c");
    shell.arg(r#"mount -t tmpfs -o size=250k tmpfs "$0" && exec "$@""#).arg(dir.path());
    let words =
        format!("{} {train} {} --out {}", log.arguments(), spilling(&dir), out.path().display());
    run(with_rowferry(&mut shell, &words)).failed_with(&[
        "spill file",
        "No space left",
        "free some",
    ]);
    let resumed =
        run(&mut log.saving_to(out.path(), &format!("{train} --resume {}", spilling(&dir))));
    assert!(resumed.stderr.contains("resuming after"), "{resumed:#?}");
    let expected = run(&mut log.saving_to(unbroken.path(), &train)).json();
    assert_eq!(resumed.json()[0]["digest"], expected[0]["digest"]);
}

#[test]
fn a_run_that_its_cap_has_refused_goes_on_by_spilling() {
    let (log, dir) = (Log::new(), TempDir::new().unwrap());
    let [out, unbroken] = [(); 2].map(|()| TempDir::new().unwrap());
    let train = format!("{WIDE} --batch 16 --checkpoint-every 2");
    run(&mut log.saving_to(out.path(), &format!("{train} --max-memory 300KB")))
        .failed_with(&["let it spill"]);
    let resumed =
        run(&mut log.saving_to(out.path(), &format!("{train} --resume {}", spilling(&dir))));
    let expected = run(&mut log.saving_to(unbroken.path(), &train)).json();
    assert_eq!(resumed.json()[0]["digest"], expected[0]["digest"]);
}

#[test]
fn a_server_spills_to_its_own_folder_and_keeps_the_rows_over_a_stop() {
    let (log, dir, root) = (Log::new(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let flags = format!("{} --checkpoint-root {}", spilling(&dir), root.path().display());
    let mut fleet = Fleet::start(&[&flags]);
    let train = format!("{WIDE} --no-valid");
    let found = log.train(&format!("{train} {}", fleet.flags()));
    assert_eq!(found["digest"], log.train(&train)["digest"]);
    let misses = &found["disk"]["misses"];
    let line =
        format!("rowferry_spill_misses_total{{replica=\"0\",table=\"embeddings\"}} {misses}");
    assert!(misses.as_u64() > Some(0) && fleet.metrics(0).contains(&line), "{}", fleet.metrics(0));
    kill_process(fleet.processes[0].pid(), Signal::TERM).unwrap();
    fleet.restart(0, &flags);
    assert_eq!(fleet.tables("list --json").json()[0]["rows"], found["rows"]);

    let plain = Fleet::start(&[""]);
    let refused =
        run(&mut rowferry(&format!("{} {} {}", log.arguments(), spilling(&dir), plain.flags())));
    refused.failed_with(&["start it with --spill-dir"]);
}

#[test]
fn flags_that_cannot_spill_are_refused_before_any_work() {
    let train = |flags: &str| run(&mut rowferry(&format!("train --demo {flags}")));
    train("--max-memory 1GB --when-full spill").failed_with(&["--spill-dir"]);
    train("--spill-dir spill").failed_with(&["needs --max-memory"]);
    train("--max-memory 1GB --when-full evict --spill-dir spill").failed_with(&["only for"]);
    train("--max-memory 1GB --spill-dir /proc/spill").failed_with(&["cannot spill rows to /proc"]);
}

#[test]
fn a_cap_that_the_index_outgrows_refuses_the_step() -> Result<()> {
    let dir = TempDir::new().unwrap();
    let job = Job::init()?;
    let table = job.table("rows", 4).max_memory(100_000, WhenFull::Spill).spill_dir(dir.path());
    let table = table.optimizer(Optimizer::sgd(1.0)).build()?;
    let step = |first: u64| {
        let ids = Vec::from_iter(first..first + 100);
        table.look_ahead(&ids)?;
        let rows = table.prefetch(&ids)?.wait()?;
        let mut step = job.step(1.0)?;
        step.rows(&rows, &[1.0; 400])?;
        step.commit(0.0).and_then(|()| job.flush())
    };
    let refusal = (0..10_000).step_by(100).try_for_each(step).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Full);
    assert!(refusal.to_string().contains("the index of spilled rows"), "{refusal}");
    Ok(())
}
