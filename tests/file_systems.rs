//! Saving where the file system lacks something, fails, or the process is killed in the middle.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::support::{Finished, OBJECT_STORE, Quirk, Running, rowferry, run, with_quirks};
use crate::train::Log;

fn train(log: &Log, out: &TempDir, flags: &str, quirks: &[Quirk]) -> Finished {
    run(with_quirks(&mut log.saving_to(out.path(), &format!("--model lr {flags}")), quirks))
}

fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn saved_steps(out: &TempDir) -> Vec<u64> {
    let found = run(rowferry("inspect --json").arg(out.path())).json();
    found.iter().map(|checkpoint| checkpoint["step"].as_u64().unwrap()).collect()
}

#[test]
fn an_object_store_ends_up_with_the_same_files_as_a_local_disk() {
    let log = Log::new();
    let local = TempDir::new().unwrap();
    let mounted = TempDir::new().unwrap();
    let flags = "-n 2 --checkpoint-every 2";
    let digest = train(&log, &local, flags, &[]).json()[0]["digest"].take();
    assert_eq!(train(&log, &mounted, flags, &OBJECT_STORE).json()[0]["digest"], digest);
    assert_eq!(
        (names_in(&mounted), saved_steps(&mounted)),
        (names_in(&local), saved_steps(&local))
    );
    assert!(!names_in(&local).contains(&"checkpoint-000001".to_owned()));
}

#[test]
fn without_locks_a_second_job_is_refused_on_this_host_and_noticed_from_another() {
    let out = TempDir::new().unwrap();
    let endless =
        "train --demo --model lr --no-valid --epochs 100000 --checkpoint-every 50 --resume --out";
    let start = || Running::start(with_quirks(rowferry(endless).arg(out.path()), &OBJECT_STORE));
    let first = start();
    first.wait_for("plan for");
    start().finish().failed_with(&["another job is using"]);
    drop(first);

    let after_a_kill = start();
    after_a_kill.wait_for("plan for");
    fs::write(out.path().join("lock"), "1 1 the boot id of another host").unwrap();
    after_a_kill.finish().failed_with(&["another job has taken"]);
}

#[test]
fn a_checkpoint_that_is_half_moved_does_not_show_and_a_resume_takes_it_up() {
    let log = Log::of_24_steps();
    let digest = log.train("--model lr")["digest"].take();
    for file in ["manifest.json", "dense.safetensors", "table-0"] {
        let out = TempDir::new().unwrap();
        let moved = format!("checkpoint-000002/{file}");
        let quirks = [Quirk::NoFolderRename, Quirk::KillAtRename(&moved)];
        train(&log, &out, "--checkpoint-every 10", &quirks).failed_with(&[]);
        assert_eq!(saved_steps(&out), [10]);
        let resumed = train(&log, &out, "--resume", &OBJECT_STORE);
        assert!(resumed.stderr.contains("resuming after step 20"), "{resumed:#?}");
        assert_eq!((&resumed.json()[0]["digest"], saved_steps(&out)), (&digest, vec![10, 20, 24]));
    }
}

#[test]
fn a_folder_that_cannot_take_a_checkpoint_is_refused_before_the_first_step() {
    let log = Log::new();
    // The last is what only a shard writes.
    for quirk in
        [Quirk::FailRename(""), Quirk::FailSync("safetensors"), Quirk::FailSync("partial/.tmp")]
    {
        let out = TempDir::new().unwrap();
        let refused = train(&log, &out, "", &[quirk]).failed_with(&["Input/output error"]);
        assert!(!refused.stderr.contains("plan for"), "{refused:#?}");
        assert_eq!(names_in(&out), ["lock"]);
    }
}

#[test]
fn a_last_save_that_fails_keeps_what_it_wrote() {
    let log = Log::of_24_steps();
    let out = TempDir::new().unwrap();
    let partial = out.path().join("checkpoint-000001.partial");
    let kept = format!("stays in {}", partial.display());
    train(&log, &out, "", &[Quirk::FailSync("table-0")]).failed_with(&[&kept]);
    assert_eq!(names_in(&partial), ["dense.safetensors"]);

    train(&log, &out, "", &[Quirk::FailRename("checkpoint-000001")])
        .failed_with(&[&kept, "is whole"]);
    train(&log, &out, "", &[]).failed_with(&["checkpoints of an earlier run"]);
    let resumed = train(&log, &out, "--resume", &[]);
    assert!(resumed.stderr.contains("resuming after step 24"), "{resumed:#?}");
    assert_eq!(resumed.json()[0]["digest"], log.train("--model lr")["digest"]);
}

#[test]
fn a_file_that_cannot_be_looked_at_stops_pruning_and_nothing_else() {
    let log = Log::of_24_steps();
    for file in ["manifest.json", "dense.safetensors", "table-0"] {
        let out = TempDir::new().unwrap();
        let last = format!("checkpoint-000003/{file}");
        let flags = "--checkpoint-every 10 --keep-checkpoints 1";
        let said = train(&log, &out, flags, &[Quirk::FailStat(&last)]).succeeded().stderr;
        assert!(said.contains("old checkpoints stay"), "{said}");
        assert!(saved_steps(&out).ends_with(&[20, 24]));
    }
}

#[test]
fn a_save_looks_at_no_more_files_when_more_checkpoints_are_kept() {
    let log = Log::new();
    let stats = |keep: usize| -> u64 {
        let flags = format!("--batch 32 --checkpoint-every 1 --keep-checkpoints {keep}");
        let out = TempDir::new().unwrap();
        let said = train(&log, &out, &flags, &[Quirk::CountStats]).succeeded().stderr;
        assert!((keep..keep + 18).contains(&saved_steps(&out).len()));
        said.rsplit_once("stats: ").unwrap().1.trim().parse().unwrap()
    };
    let few = stats(3);
    let many = stats(100);
    assert!(few > 171 && many <= few, "{few} {many}");
}

#[test]
fn an_export_that_is_killed_can_be_repeated_and_a_whole_one_is_never_replaced() {
    let log = Log::new();
    let model = TempDir::new().unwrap();
    let whole = TempDir::new().unwrap();
    train(&log, &model, "", &[]).succeeded();
    let export = |to: &TempDir, quirks: &[Quirk]| {
        run(with_quirks(rowferry("export").arg(model.path()).arg(to.path()), quirks))
    };
    export(&whole, &[]).succeeded();
    for file in ["dense.safetensors", "rows.parquet", "config.json"] {
        let to = TempDir::new().unwrap();
        export(&to, &[Quirk::KillAtRename(file)]).failed_with(&[]);
        assert!(!to.path().join("config.json").exists());
        export(&to, &OBJECT_STORE).succeeded();
        assert_eq!(names_in(&to), ["config.json", "dense.safetensors", "ids.py", "rows.parquet"]);
        let read = |folder: &TempDir| fs::read(folder.path().join("dense.safetensors")).unwrap();
        assert_eq!(read(&to), read(&whole));
        export(&to, &[]).failed_with(&["already"]);
    }
}
