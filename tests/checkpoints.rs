//! `rowferry train` with `--out`: resuming, refusing, and inspecting.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use crate::serve::{Fleet, python};
use crate::support::{
    Finished, Running, command, rowferry, run, skip_unavailable, with_rowferry, workspace,
};
use crate::train::{Log, auc};

fn train(log: &Log, out: impl AsRef<Path>, flags: &str) -> Finished {
    run(&mut log.saving_to(out.as_ref(), flags))
}

fn inspect(out: impl AsRef<Path>) -> Finished {
    run(rowferry("inspect --json").arg(out.as_ref()))
}

fn digest(finished: Finished) -> Value {
    finished.json()[0]["digest"].take()
}

#[test]
fn a_run_resumes_within_an_epoch_on_other_servers_and_other_workers() {
    let log = Log::new();
    let unbroken = log.train("-n 2 --model fm --min-count 2");
    for flags in ["-n 2 --servers 1", "-n 2 --servers 3", "-n 3"] {
        let out = TempDir::new().unwrap();
        let saving = "--checkpoint-every 13 --keep-checkpoints 99";
        train(&log, &out, &format!("-n 2 --servers 2 --model fm --min-count 2 {saving}"))
            .succeeded();
        for later in &inspect(&out).json()[1..] {
            fs::remove_dir_all(out.path().join(later["name"].as_str().unwrap())).unwrap();
        }
        let resumed = train(&log, &out, &format!("{flags} --model fm --min-count 2 --resume"));
        assert!(resumed.stderr.contains("resuming after step 13"), "{resumed:#?}");
        let report = resumed.json().remove(0);
        assert!((auc(&report) - auc(&unbroken)).abs() < 0.002);
        assert!(flags == "-n 3" || report["digest"] == unbroken["digest"], "{flags}");
    }
}

#[test]
fn a_damaged_checkpoint_is_named_by_inspect_and_passed_over_by_resume() {
    let log = Log::of_24_steps();
    let out = TempDir::new().unwrap();
    let report = train(&log, &out, "--model lr --checkpoint-every 10").json().remove(0);
    let found = inspect(&out).json();
    assert_eq!(found.iter().map(|c| c["step"].as_u64().unwrap()).collect::<Vec<_>>(), [10, 20, 24]);
    assert!(found[2]["tables"][0]["rows"] == report["rows"] && found[2]["verified"] == true);

    let file = out.path().join("checkpoint-000003/table-0.shard-0-of-1.safetensors");
    fs::File::options().write(true).open(&file).unwrap().set_len(100).unwrap();
    let shown = run(rowferry("inspect").arg(out.path())).failed_with(&[]).stdout;
    let verdict = format!("does not verify: {}: it has 100 bytes", file.display());
    assert!(shown.contains(&verdict) && shown.matches("verifies").count() == 2, "{shown}");
    inspect(out.path().join("checkpoint-000002")).succeeded();
    let elsewhere = TempDir::new().unwrap();
    let one = out.path().join("checkpoint-000001");
    run(command("cp -rT").arg(one).arg(elsewhere.path())).succeeded();
    train(&log, &elsewhere, "--model lr --resume").failed_with(&["is one checkpoint"]);
    inspect(log.path().parent().unwrap()).failed_with(&["log.csv", "--label"]);

    let resumed = train(&log, &out, "--model lr --resume");
    let phrases = [file.to_str().unwrap(), "resuming after step 20"];
    assert!(phrases.iter().all(|phrase| resumed.stderr.contains(phrase)), "{resumed:#?}");
    assert_eq!(digest(resumed), report["digest"]);
}

#[test]
fn an_old_folder_other_flags_and_other_data_are_refused_without_restarts() {
    let log = Log::new();
    let out = TempDir::new().unwrap();
    let first = train(&log, &out, "--model fm --resume");
    assert!(first.succeeded().stderr.contains("no checkpoint to resume"));
    let before = inspect(&out).json();
    let edited =
        Log::edited(|line, text| if line == 900 { text.replace(",u", ",v") } else { text });
    let cases = [
        (&log, "--model fm", "holds the checkpoints of an earlier run"),
        (&log, "--model lr --resume", "--model was fm, but is now lr"),
        (&log, "--model fm --resume --batch 100", "--batch was 64, but is now 100"),
        (&log, "--model fm --resume --max-memory 1GB", "--when-full was unset"),
        (&log, "--model fm --resume --drop item", "list of columns was"),
        (&edited, "--model fm --resume", "the set of rows was 1793 training rows with checksum"),
    ];
    for (log, flags, phrase) in cases {
        let refused =
            train(log, &out, &format!("-n 2 --max-restarts 2 {flags}")).failed_with(&[phrase]);
        assert!(!refused.stderr.contains("restart 1"), "{refused:#?}");
    }
    assert_eq!(inspect(&out).json(), before);
}

#[test]
fn two_jobs_cannot_share_a_folder() {
    let out = TempDir::new().unwrap();
    let endless = format!(
        "train --demo --model lr --no-valid --epochs 100000 --resume --out {}",
        out.path().display()
    );
    let first = Running::start(&mut rowferry(&endless));
    first.wait_for("plan for");
    run(&mut rowferry(&endless)).failed_with(&["another job is using"]);
}

#[test]
fn a_full_disk_leaves_the_earlier_checkpoint_whole() {
    if run(&mut command("unshare --mount true")).code != Some(0) {
        return skip_unavailable("mounting a small file system needs root");
    }
    let log = Log::new();
    let out = TempDir::new().unwrap();
    // The dense weights fit a second time, and the rows do not.
    let script = r#"mount -t tmpfs -o size=120k tmpfs "$0" || exit
        "$@" --out "$0" --checkpoint-every 10 && exit
        ls "$0" >&2; "$1" inspect "$0" --json"#;
    let mut shell = command("unshare --mount sh -c");
    shell.arg(script).arg(out.path());
    let finished = run(with_rowferry(&mut shell, &format!("{} --model fm -n 2", log.arguments())));
    let said = &finished.stderr;
    assert!(said.contains("No space left") && said.contains("checkpoint-000001\nlock\n"), "{said}");
    let found = finished.json();
    assert!(found.len() == 1 && found[0]["step"] == 10 && found[0]["verified"] == true);
}

#[test]
fn running_servers_save_only_under_their_root_and_a_restarted_one_is_refilled() {
    let log = Log::of_24_steps();
    let root = TempDir::new().unwrap();
    let elsewhere = TempDir::new().unwrap();
    let rooted = format!("--checkpoint-root {}", root.path().display());
    let out = root.path().join("out");
    let flags = |fleet: &Fleet, more| format!("--model fm {} {more}", fleet.flags());
    train(&log, &out, &flags(&Fleet::start(&[""]), "")).failed_with(&["--checkpoint-root DIR"]);
    let mut fleet = Fleet::start(&[&rooted, &rooted]);
    std::os::unix::fs::symlink(&elsewhere, root.path().join("link")).unwrap();
    for outside in [elsewhere.path(), &root.path().join("link")] {
        train(&log, outside, &flags(&fleet, "")).failed_with(&["is not under"]);
    }

    let unbroken = digest(train(&log, &out, &flags(&fleet, "--checkpoint-every 13")));
    fs::remove_dir_all(out.join("checkpoint-000003")).unwrap();
    let replacement = Fleet::start(&[&rooted]);
    fleet.addresses[1] = replacement.addresses[0].clone();
    train(&log, root.path().join("new"), &flags(&fleet, "--resume"))
        .failed_with(&["lost its rows"]);
    assert_eq!(digest(train(&log, &out, &flags(&fleet, "--resume"))), unbroken);
}

#[test]
fn the_golden_checkpoints_match_the_manual_and_still_resume() {
    run(&mut python("tests/golden_format.py")).succeeded();
    let golden = workspace().join("tests/golden/train-v1");
    let out = TempDir::new().unwrap();
    run(command("cp -r").arg(golden.join("checkpoint-000001")).arg(out.path())).succeeded();
    let mut resume =
        rowferry("train --label click --dim 2 --hidden 3 --batch 4 --resume --json -n 2 --out");
    let resumed = run(resume.arg(out.path()).arg(golden.join("log.csv")));
    assert_eq!(digest(resumed), "8010b3f201af88de1e414106a0c798b1");
}

#[test]
fn the_checkpoint_benchmark_loads_what_it_saved() {
    let folder = TempDir::new().unwrap();
    let found =
        run(rowferry("bench checkpoint --size 20MB --json --dir").arg(folder.path())).json();
    let bytes = |field: &str| found[0][field].as_u64().unwrap();
    assert!(bytes("bytes") > 20_000_000 && bytes("increment_bytes") < bytes("bytes") * 3 / 100);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
