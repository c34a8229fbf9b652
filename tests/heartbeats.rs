//! A peer that is dead, frozen or cut off is named in time, and one that is only slow is not.

use std::process::Command;
use std::time::{Duration, Instant};

use rowferry::Job;
use rustix::process::{Signal, kill_process};

use crate::support::{
    Hosts, OPEN_MPI, Running, command, is_rank, rowferry, run, this_test_as_ranks, with_rowferry,
};

const ENDLESS: &str = "train --demo --model lr --epochs 100000";
const FOR_A_DEATH: Duration = Duration::from_secs(2);
const FOR_A_SILENCE: Duration = Duration::from_secs(15);

fn training(command: &mut Command) -> Running {
    let running = Running::start(command);
    running.wait_for("plan for");
    running
}

/// Sends `signal` to rank 1 of a job on each route, all at the same time.
fn assert_rank_1_is_named(signal: Signal, deadline: Duration, how: &str) {
    let mut outside = command(&format!("{OPEN_MPI} -n 2 --bind-to none"));
    with_rowferry(&mut outside, ENDLESS);
    let own = ["shm", "pserver", "mpi"]
        .map(|route| rowferry(&format!("{ENDLESS} -n 2 --collective {route}")));
    // mpirun itself ends a job whose rank has died, before the others can speak.
    let jobs = own.into_iter().chain((signal == Signal::STOP).then_some(outside));
    let hit = |mut command| {
        let job = training(&mut command);
        kill_process(*job.descendants().last().unwrap(), signal).unwrap();
        (job, Instant::now())
    };
    std::thread::scope(|scope| {
        for (number, (job, start)) in jobs.map(hit).enumerate() {
            scope.spawn(move || {
                let line = job.wait_for("rank 1 on ");
                assert!(
                    start.elapsed() < deadline && line.contains(how),
                    "{:?} {line}",
                    start.elapsed()
                );
                // On the third route, rowferry's own mpirun races rank 0 in the same way.
                let may_be_silent = signal == Signal::KILL && number == 2;
                let words = if may_be_silent { "error: rank 1" } else { "rank 0 was in " };
                // If rank 1 stops in the middle of an MPI transfer, rank 0 can only exit.
                let stderr = job.finish().failed_with(&[]).stderr;
                let was_stuck =
                    stderr.contains("cannot be cancelled, so this process ends: rank 1");
                assert!(was_stuck || stderr.contains(words), "{stderr}");
            });
        }
    });
}

#[test]
fn a_killed_rank_is_named_within_2_s_on_every_route() {
    assert_rank_1_is_named(Signal::KILL, FOR_A_DEATH, "ended before the job did");
}

#[test]
fn a_frozen_rank_is_named_within_15_s_on_every_route() {
    assert_rank_1_is_named(Signal::STOP, FOR_A_SILENCE, "frozen");
}

#[test]
fn a_cut_cable_is_named_within_15_s_with_and_without_mpi() {
    for has_mpi in [true, false] {
        let Some(hosts) = Hosts::create() else { return };
        let mut launcher = hosts.open_mpi(2);
        if !has_mpi {
            launcher.env("ROWFERRY_MPI_LIBRARY", "none").env("ROWFERRY_TOKEN", "sesame");
            launcher.env("ROWFERRY_RENDEZVOUS", "north:7164");
        }
        let job = training(with_rowferry(&mut launcher, ENDLESS));
        hosts.cut_cable();
        let start = Instant::now();
        let line = job.wait_for("error: ");
        assert!(start.elapsed() < FOR_A_SILENCE, "{:?}", start.elapsed());
        assert!(line.contains("rank 1 on south") && line.contains("cut off"), "{line}");
    }
}

#[test]
fn a_rank_that_is_busy_for_a_minute_is_not_declared_dead() {
    if is_rank() {
        let job = Job::init().unwrap();
        let start = Instant::now();
        while job.rank() == 1 && start.elapsed() < Duration::from_secs(61) {
            // It computes for longer than a silence may last, and then leaves the core to other tests.
            if start.elapsed() > Duration::from_secs(12) {
                std::thread::sleep(Duration::from_millis(100));
            }
        }
        job.barrier().unwrap();
        return job.finish().unwrap();
    }
    run(this_test_as_ranks(&mut rowferry("run -n 2 --servers 1 --"))).succeeded();
}
