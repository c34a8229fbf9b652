//! A signal gives a program the time to save, whoever gets it and however the ranks were started.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rowferry::{Job, ReduceOp};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use signal_hook::consts::SIGTERM;
use tempfile::TempDir;

use crate::support::{
    MPICH, OPEN_MPI, Running, assert_all_end, command, is_rank, rowferry, run, this_test_as_ranks,
};
use crate::train::Log;

const SOON: Duration = Duration::from_secs(10);
const STEP: Duration = Duration::from_millis(10);

/// Like Intel's, this `mpirun` is a shell script that waits for the real one.
fn scripted_mpirun(folder: &Path) -> PathBuf {
    let path = folder.join("mpirun");
    let text = format!("#!/bin/sh\n{MPICH} \"$@\"\nexit $?\n");
    // Written by a child, because a file that this process holds open cannot be executed.
    run(command("sh -c").args(["printf %s \"$0\" > \"$1\"; chmod +x \"$1\"", &text]).arg(&path))
        .succeeded();
    path
}

fn own_handler() -> Arc<AtomicBool> {
    let flag = Arc::default();
    signal_hook::flag::register(SIGTERM, Arc::clone(&flag)).unwrap();
    flag
}

/// Takes steps until `is_asked`, and then writes their number to a file of this rank's.
fn train_until(job: Job, saving: Duration, is_asked: impl Fn(&Job) -> bool) {
    let mut steps = 0;
    while !is_asked(&job) {
        steps += 1;
        if steps == 2 {
            // In one piece, or MPICH puts the rank's prefix in between.
            let line = format!("rank {} trains as process {}\n", job.rank(), std::process::id());
            eprint!("{line}");
        }
        std::thread::sleep(STEP);
    }
    std::thread::sleep(saving);
    let file = Path::new(&std::env::var("OUT").unwrap()).join(job.rank().to_string());
    std::fs::write(file, steps.to_string()).unwrap();
    job.finish().unwrap();
}

#[derive(Clone, Copy, Debug)]
enum Target {
    Launcher,
    Group,
    LastRank,
}

/// Returns the launcher's exit status, once both ranks have saved the same step.
fn assert_saves(launcher: &mut Command, target: Target) -> Option<i32> {
    let out = TempDir::new().unwrap();
    let running =
        Running::start(this_test_as_ranks(launcher).env("OUT", out.path()).process_group(0));
    let line = running.wait_for("rank 1 trains");
    let last_rank = Pid::from_raw(line.rsplit(' ').next().unwrap().parse().unwrap()).unwrap();
    match target {
        Target::Launcher => kill_process(running.pid(), Signal::TERM).unwrap(),
        Target::Group => kill_process_group(running.pid(), Signal::TERM).unwrap(),
        Target::LastRank => kill_process(last_rank, Signal::TERM).unwrap(),
    }
    let finished = running.finish_within(3 * SOON);
    let saved = ["0", "1"].map(|rank| std::fs::read_to_string(out.path().join(rank)).ok());
    assert!(saved[0].is_some() && saved[0] == saved[1], "{launcher:?}, {target:?}: {finished:#?}");
    assert!(!finished.stderr.contains("error"), "{launcher:?}, {target:?}: {finished:#?}");
    finished.code
}

fn behind_a_shell() -> Command {
    let mut launcher = rowferry("run -n 2 -- sh -c");
    launcher.args(["\"$@\"; true", "sh"]);
    launcher
}

fn through(mpirun: impl AsRef<Path>) -> Command {
    let mut launcher = rowferry("run -n 2 --collective mpi --");
    launcher.env("ROWFERRY_MPIRUN", mpirun.as_ref());
    launcher
}

#[test]
fn a_program_with_a_handler_of_its_own_gets_the_signal_and_the_time_to_save() {
    if is_rank() {
        let job = Job::init().unwrap();
        let flag = own_handler();
        // This is longer than the ranks of a failed job get.
        return train_until(job, Duration::from_millis(2500), |job| {
            let mut count = [i32::from(flag.load(SeqCst))];
            job.allreduce(&mut count, ReduceOp::Sum).unwrap();
            count == [2]
        });
    }
    let folder = TempDir::new().unwrap();
    let cases = [
        (rowferry("run -n 2 --servers 1 --max-restarts 1 --"), Target::Launcher),
        (behind_a_shell(), Target::Launcher),
        (behind_a_shell(), Target::Group),
        (through(OPEN_MPI), Target::Launcher),
        (through(scripted_mpirun(folder.path())), Target::Group),
    ];
    let name = std::thread::current().name().unwrap().to_owned();
    std::thread::scope(|scope| {
        for (mut launcher, target) in cases {
            let check = move || assert_eq!(assert_saves(&mut launcher, target), Some(143));
            std::thread::Builder::new().name(name.clone()).spawn_scoped(scope, check).unwrap();
        }
    });
}

#[test]
fn should_stop_tells_all_ranks_at_the_same_step() {
    if is_rank() {
        let job = Job::init().unwrap();
        return train_until(job, Duration::ZERO, |job| job.should_stop().unwrap());
    }
    let folder = TempDir::new().unwrap();
    for target in [Target::Launcher, Target::Group, Target::LastRank] {
        assert_eq!(assert_saves(&mut rowferry("run -n 2 --"), target), Some(143));
    }
    let scripted = &mut through(scripted_mpirun(folder.path()));
    assert_eq!(assert_saves(scripted, Target::Group), Some(143));
    let foreign = &mut command(&format!("{OPEN_MPI} -n 2"));
    assert_eq!(assert_saves(foreign, Target::LastRank), Some(0));
}

#[test]
fn a_step_carries_the_signal_so_that_should_stop_waits_for_nobody() {
    if !is_rank() {
        for route in ["shm", "pserver", "mpi"] {
            let mut launcher = rowferry(&format!("run -n 3 --collective {route} --"));
            let finished = run(this_test_as_ranks(&mut launcher));
            assert_eq!(finished.code, Some(143), "{finished:#?}");
        }
        return;
    }
    let job = Job::init().unwrap();
    let mut dense = job.dense("d", &[0.0; 5000], rowferry::Optimizer::sgd(1.0)).unwrap();
    assert!(!job.should_stop().unwrap());
    for is_signalled in [false, true] {
        if is_signalled && job.rank() == 1 {
            signal_hook::low_level::raise(Signal::TERM.as_raw()).unwrap();
        }
        let mut step = job.step(1.0).unwrap();
        step.dense(&mut dense, |_, _| {}).unwrap();
        step.commit(0.0).unwrap();
        // A collective of its own would meet the other ranks' barrier.
        if job.rank() == 0 {
            assert_eq!(job.should_stop().unwrap(), is_signalled);
        }
        job.barrier().unwrap();
    }
    job.finish().unwrap();
}

#[test]
#[allow(unsafe_code)]
fn should_stop_shares_the_signal_with_a_handler_set_later_and_lets_it_end_a_fork() {
    static IS_HANDLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn handle(_: i32) {
        IS_HANDLED.store(true, SeqCst);
    }
    if !is_rank() {
        run(this_test_as_ranks(&mut command("env"))).succeeded();
        return;
    }
    let job = Job::init().unwrap();
    assert!(!job.should_stop().unwrap());
    // SAFETY: the child makes only system calls, and the handler only stores to an atomic.
    unsafe {
        let child = libc::fork();
        let mut status = 0;
        if child == 0 {
            libc::raise(SIGTERM);
            libc::_exit(0);
        }
        libc::waitpid(child, &mut status, 0);
        assert!(libc::WIFSIGNALED(status));
        // As Python does it, with no thought for the handler before.
        libc::signal(SIGTERM, handle as extern "C" fn(i32) as libc::sighandler_t);
    }
    assert!(!job.should_stop().unwrap());
    signal_hook::low_level::raise(SIGTERM).unwrap();
    assert!(job.should_stop().unwrap() && IS_HANDLED.swap(false, SeqCst));
    job.finish().unwrap();
    signal_hook::low_level::raise(SIGTERM).unwrap();
    assert!(IS_HANDLED.load(SeqCst));
}

#[test]
fn a_program_with_no_handler_ends_at_once() {
    if is_rank() {
        let job = Job::init().unwrap();
        return train_until(job, Duration::ZERO, |job| job.barrier().is_err());
    }
    let mut never_joins = rowferry("run -n 2 -- bash -c");
    never_joins.args(["echo rank $RANK trains >&2; sleep 600; true", "bash"]);
    for mut launcher in [rowferry("run -n 2 --"), behind_a_shell(), through(MPICH), never_joins] {
        let running = Running::start(this_test_as_ranks(&mut launcher));
        running.wait_for("rank 1 trains");
        let processes = running.descendants();
        kill_process(running.pid(), Signal::TERM).unwrap();
        let finished = running.finish_within(SOON).failed_with(&["interrupted by SIGTERM"]);
        assert_eq!(finished.code, Some(143));
        assert_all_end(&processes, Duration::ZERO);
    }
}

#[test]
fn a_program_that_goes_on_is_ended_by_the_timeout_or_a_second_signal() {
    let start = |flags: &str| {
        let script = "trap 'echo noted >&2' TERM; echo ready >&2; while :; do sleep 0.1; done";
        let running = Running::start(rowferry(&format!("run {flags} -- sh -c")).arg(script));
        running.wait_for("ready");
        kill_process(running.pid(), Signal::TERM).unwrap();
        running.wait_for("noted");
        running
    };
    let timed = start("--timeout 1");
    let waiting = start("");
    waiting.wait_for("up to 1800 s to end; a second signal");
    kill_process(waiting.pid(), Signal::INT).unwrap();
    waiting.finish_within(SOON).failed_with(&["interrupted by SIGINT"]);
    timed.finish_within(SOON).failed_with(&["had not ended 1 s later"]);
}

#[test]
fn train_saves_when_the_group_of_a_scripted_mpirun_is_signalled() {
    let log = Log::new();
    let folder = TempDir::new().unwrap();
    let flags = "-n 2 --collective mpi --model fm --batch 2";
    let mut train = log.saving_to(&folder.path().join("out"), flags);
    train.env("ROWFERRY_MPIRUN", scripted_mpirun(folder.path()));
    let running = Running::start(train.process_group(0));
    running.wait_for("plan for");
    kill_process_group(running.pid(), Signal::TERM).unwrap();
    assert_eq!(running.finish().failed_with(&["which is saved"]).code, Some(143));
}

#[test]
fn suspending_the_launcher_suspends_the_ranks_of_its_mpirun() {
    let running = Running::start(through(MPICH).args(["sh", "-c", "echo up >&2; exec sleep 600"]));
    running.wait_for("up");
    let state = format!("/proc/{}/stat", running.descendants().last().unwrap().as_raw_pid());
    let is_stopped = |path: &str| std::fs::read_to_string(path).unwrap().contains(") T ");
    let becomes = |path: &str, wanted: bool| {
        (0..1000).any(|_| {
            std::thread::sleep(STEP);
            is_stopped(path) == wanted
        })
    };
    kill_process(running.pid(), Signal::TSTP).unwrap();
    assert!(becomes(&format!("/proc/{}/stat", running.pid().as_raw_pid()), true));
    assert!(becomes(&state, true));
    kill_process(running.pid(), Signal::CONT).unwrap();
    assert!(becomes(&state, false));
}
