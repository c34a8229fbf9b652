//! The workers of `rowferry train` share their reading, through scratch files that never outlive them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::{
    Hosts, OPEN_MPI, Running, assert_all_end, command, rowferry, run, skip_unavailable,
    with_rowferry,
};

const FLAGS: &str = "--label click --model lr --batch 4096 --json";

/// 400 KB, so that several workers get a share.
fn log() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("log.csv");
    let row =
        |row: u64| format!("{},user{},{}.5,t{}|t\n", row % 3 % 2, row % 999, row % 300, row % 7);
    fs::write(
        &path,
        "click,user,price,tags\n".to_owned() + &(0..20_000).map(row).collect::<String>(),
    )
    .unwrap();
    (folder, path)
}

/// Runs `program` as `"$@"` in a line of bash, where `$0` is `path`.
fn in_shell(line: &str, path: &Path, program: &Command) -> Command {
    let mut shell = Command::new("bash");
    shell.args(["-c", line]).arg(path).arg(program.get_program()).args(program.get_args());
    shell.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

fn digest(command: &mut Command) -> serde_json::Value {
    run(command).json().remove(0)["digest"].take()
}

/// The scratch files that a process has open, as the kernel names them.
fn unlinked_files(process: Pid) -> Vec<String> {
    let open =
        fs::read_dir(format!("/proc/{}/fd", process.as_raw_pid())).into_iter().flatten().flatten();
    let targets =
        open.filter_map(|entry| Some(fs::read_link(entry.path()).ok()?.display().to_string()));
    targets
        .filter(|target| target.ends_with("(deleted)") && !target.starts_with("/memfd"))
        .collect()
}

#[test]
fn a_pipe_reaches_all_workers_however_they_were_started() {
    let (_folder, path) = log();
    let train = |words: &str| rowferry(&format!("train {FLAGS} {words}"));
    let expected = digest(train("-n 3").arg(&path));
    let mut under_mpirun = command(&format!("{OPEN_MPI} -n 3"));
    with_rowferry(&mut under_mpirun, &format!("train {FLAGS} --collective shm"));
    for (line, program) in [
        (r#"gzip < "$0" | "$@" -"#, train("-n 3")),
        (r#""$@" <(cat "$0")"#, train("-n 3 --collective pserver")),
        (r#""$@" /dev/stdin < "$0""#, under_mpirun),
    ] {
        assert_eq!(digest(&mut in_shell(line, &path, &program)), expected, "{line}");
    }
    let restarting = train(&format!("--max-restarts 1 --out {}.out", path.display()));
    run(&mut in_shell(r#"cat "$0" | "$@" -"#, &path, &restarting))
        .failed_with(&["drop --max-restarts"]);
}

#[test]
fn each_host_gets_the_rows_of_a_file_or_a_pipe() {
    let Some(hosts) = Hosts::create() else { return };
    let (_folder, path) = log();
    let expected = digest(rowferry(&format!("train {FLAGS} -n 4")).arg(&path));
    for line in [r#""$@" "$0""#, r#"cat "$0" | "$@" -"#] {
        let mut launcher = hosts.open_mpi(4);
        launcher.env("ROWFERRY_MPI_LIBRARY", "none").env("ROWFERRY_TOKEN", "sesame");
        with_rowferry(launcher.env("ROWFERRY_RENDEZVOUS", "north:7164"), &format!("train {FLAGS}"));
        assert_eq!(digest(&mut in_shell(line, &path, &launcher)), expected, "{line}");
    }
}

#[test]
fn a_full_scratch_disk_is_named_once() {
    let (folder, path) = log();
    let scratch = folder.path().join("small");
    fs::create_dir(&scratch).unwrap();
    if run(&mut command("unshare --mount true")).code != Some(0) {
        return skip_unavailable("mounting a small file system needs root");
    }
    let mut train = rowferry(&format!("train {FLAGS} -n 3 --scratch"));
    let mount =
        r#"exec unshare --mount sh -ec 'mount -t tmpfs -o size=300k tmpfs "$0"; "$@"' "$0" "$@""#;
    let failure = run(&mut in_shell(mount, &scratch, train.arg(&scratch).arg(path)));
    let failure = failure.failed_with(&["small: cannot keep", "No space left", "--scratch"]);
    assert_eq!(failure.stderr.matches("No space left").count(), 1, "{failure:#?}");
}

#[test]
fn scratch_is_on_a_disk_and_a_killed_job_leaves_nothing_there() {
    let (folder, path) = log();
    let scratch = folder.path().join("scratch");
    let in_memory = TempDir::new_in("/dev/shm").unwrap();
    for flags in [format!("--scratch {}", scratch.display()), String::new()] {
        let mut train =
            rowferry(&format!("train {FLAGS} -n 2 --no-valid --epochs 1000000 {flags}"));
        let job = Running::start(train.arg(&path).env("TMPDIR", in_memory.path()));
        job.wait_for("rows to train on");
        let workers = job.descendants();
        let files = unlinked_files(workers[1]);
        let is_as_asked = |file: &String| match flags.is_empty() {
            true => !file.starts_with("/dev/shm"),
            false => Path::new(file).starts_with(&scratch),
        };
        assert!(!files.is_empty() && files.iter().all(is_as_asked), "{files:?}");
        kill_process(job.pid(), Signal::KILL).unwrap();
        assert_all_end(&workers, Duration::from_secs(10));
    }
    for folder in [&scratch, in_memory.path()] {
        assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
    }
}

#[test]
fn a_signal_during_reading_ends_the_job_and_saves_no_step() {
    let (folder, path) = log();
    let pipe = folder.path().join("pipe");
    run(command("mkfifo").arg(&pipe)).succeeded();
    for workers in [1, 2] {
        let out = folder.path().join(workers.to_string());
        let job = Running::start(
            rowferry(&format!("train {FLAGS} -n {workers} --out")).arg(&out).arg(&pipe),
        );
        // It opens for both, so as not to wait for a reader. The log is more than a pipe holds.
        let _keeps_open = fs::File::options().read(true).write(true).open(&pipe).unwrap();
        run(command("cp").arg(&path).arg(&pipe)).succeeded();
        kill_process(job.pid(), Signal::TERM).unwrap();
        let finished = job.finish().failed_with(&["stopped while reading the data"]);
        assert_eq!((finished.code, out.join("checkpoint-000001").exists()), (Some(143), false));
    }
}
