//! Whatever dies, every process of the job ends soon, and the final error message names the cause.

use std::time::Duration;

use rowferry::{Job, ReduceOp};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    Running, assert_all_end, command, is_rank, rowferry, run, this_test_as_ranks, with_rowferry,
};

const SOON: Duration = Duration::from_secs(10);
const ENDLESS: &str = "train --demo --model fm --no-valid --epochs 100000 -n 2 --servers 1";

/// A job in mid-training, and its processes: two workers, then a server.
fn training() -> (Running, Vec<Pid>) {
    let launcher = Running::start(&mut rowferry(ENDLESS));
    launcher.wait_for("plan for");
    let processes = launcher.descendants();
    assert_eq!(processes.len(), 3);
    for process in &processes {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", process.as_raw_pid())).unwrap();
        assert!(!maps.contains("/dev/shm"), "a crash could leave this behind:\n{maps}");
    }
    (launcher, processes)
}

#[test]
fn a_killed_worker_or_server_is_named_and_ends_the_job() {
    for (victim, name) in ["rank 0", "rank 1", "server 0"].into_iter().enumerate() {
        let (launcher, processes) = training();
        kill_process(processes[victim], Signal::KILL).unwrap();
        launcher.finish_within(SOON).failed_with(&[&format!("error: {name} on "), "SIGKILL"]);
        assert_all_end(&processes, Duration::ZERO);
    }
}

#[test]
fn a_frozen_server_is_named_and_ends_the_job() {
    let (launcher, processes) = training();
    kill_process(processes[2], Signal::STOP).unwrap();
    launcher.finish_within(3 * SOON).failed_with(&["error: server 0 on ", "frozen"]);
    assert_all_end(&processes, Duration::ZERO);
}

#[test]
fn an_interrupted_launcher_ends_the_job() {
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let (launcher, processes) = training();
        kill_process(launcher.pid(), signal).unwrap();
        assert_eq!(launcher.finish_within(SOON).failed_with(&["interrupted"]).code, Some(code));
        assert_all_end(&processes, Duration::ZERO);
    }
}

#[test]
fn a_killed_launcher_takes_the_job_with_it() {
    let (launcher, processes) = training();
    kill_process(launcher.pid(), Signal::KILL).unwrap();
    assert_all_end(&processes, SOON);
}

#[test]
fn a_killed_launcher_also_ends_ranks_behind_a_shell_script() {
    if is_rank() {
        let job = Job::init().unwrap();
        job.barrier().unwrap();
        eprintln!("asleep");
        return std::thread::sleep(Duration::from_secs(600));
    }
    let mut command = rowferry("run -n 2 -- sh -c");
    let launcher = Running::start(this_test_as_ranks(command.args(["\"$@\"; true", "sh"])));
    launcher.wait_for("asleep");
    let processes = launcher.descendants();
    assert_eq!(processes.len(), 4);
    kill_process(launcher.pid(), Signal::KILL).unwrap();
    assert_all_end(&processes, SOON);
}

#[test]
fn a_panic_ends_ranks_that_wait_and_ranks_that_sleep() {
    if is_rank() {
        let job = Job::init().unwrap();
        job.barrier().unwrap();
        match job.rank() {
            0 => drop(job.allreduce(&mut [1.0f32], ReduceOp::Sum).unwrap_err()),
            1 => panic!("out of cheese"),
            _ => std::thread::sleep(Duration::from_secs(600)),
        }
        return;
    }
    let launcher = Running::start(this_test_as_ranks(&mut rowferry("run -n 3 --")));
    launcher.wait_for("[1] out of cheese");
    launcher.finish_within(SOON).failed_with(&["error: rank 1 on ", "panicked"]);
}

#[test]
fn a_rank_that_exits_without_joining_does_not_leave_the_others_waiting() {
    if is_rank() {
        if std::env::var("ROWFERRY_RANK").unwrap() == "0" {
            Job::init().unwrap_err();
        }
        return;
    }
    let launcher = Running::start(this_test_as_ranks(&mut rowferry("run -n 2 --")));
    launcher.finish_within(3 * SOON).failed_with(&["rank 1 ended without joining"]);
}

#[test]
fn any_program_runs_with_its_output_prefixed_and_its_status_passed_on() {
    let shell = |script| run(rowferry("run -n 2 -- sh -c").arg(script));
    let fine = shell("echo \"$ROWFERRY_RANK of $ROWFERRY_SIZE\"").succeeded();
    let mut lines: Vec<&str> = fine.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["[0] 0 of 2", "[1] 1 of 2"]);

    let failed = shell("[ $ROWFERRY_RANK = 1 ] && exit 7; sleep 600; true");
    assert_eq!(failed.failed_with(&["rank 1"]).code, Some(7));
    run(&mut rowferry("run -n 2 -- ./absent")).failed_with(&["cannot start \"./absent\""]);
}

#[test]
fn a_job_under_nohup_survives_a_hang_up() {
    let launcher =
        Running::start(with_rowferry(&mut command("nohup"), "train --demo --model fm -n 2"));
    launcher.wait_for("plan for");
    for process in launcher.descendants().into_iter().chain([launcher.pid()]) {
        kill_process(process, Signal::HUP).unwrap();
    }
    assert!(launcher.finish().succeeded().stdout.contains("AUC"));
}

#[test]
fn output_that_cannot_be_written_ends_the_job_and_a_stalled_reader_does_not_hold_it() {
    let shell = |script: &str| Running::start(with_rowferry(command("bash -c").arg(script), ""));
    shell("exec $0 run -n 2 -- echo hello >/dev/full").finish().failed_with(&["No space left"]);
    shell("set -o pipefail; $0 run -n 2 -- yes | head -1")
        .finish_within(SOON)
        .failed_with(&["Broken pipe"]);

    let stalled = shell(
        "exec $0 run -n 1 -- sh -c 'head -c 100000 /dev/zero; echo full >&2; yes' > >(exec sleep 20)",
    );
    stalled.wait_for("full");
    let reader = stalled.descendants()[0];
    kill_process(stalled.pid(), Signal::TERM).unwrap();
    stalled.finish_within(SOON).failed_with(&["interrupted"]);
    kill_process(reader, Signal::KILL).unwrap();
}
