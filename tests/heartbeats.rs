//! A peer that is dead, frozen or cut off is named in time, and one that is only slow is not.

use std::process::Command;
use std::time::{Duration, Instant};

use rowferry::Job;
use rustix::process::{Signal, kill_process};

use crate::support::{
    Hosts, OPEN_MPI, Running, command, is_rank, rowferry, run, this_test_as_ranks, with_rowferry,
};

const ENDLESS: &str = "train --demo --model lr --no-valid --epochs 100000";
const FOR_A_DEATH: Duration = Duration::from_secs(2);
/// `ROWFERRY_HEARTBEAT`, in seconds. Ten missed heartbeats are a silence.
const DEFAULT_HEARTBEAT: f64 = 1.0;
const SHORT_HEARTBEAT: f64 = 0.3;

fn for_a_silence(heartbeat: f64) -> Duration {
    Duration::from_secs_f64(10.0 * heartbeat + 5.0)
}

fn with_heartbeat(command: &mut Command, heartbeat: f64) -> &mut Command {
    if heartbeat != DEFAULT_HEARTBEAT {
        command.env("ROWFERRY_HEARTBEAT", heartbeat.to_string());
    }
    command
}

fn training(command: &mut Command) -> Running {
    let running = Running::start(command);
    running.wait_for("plan for");
    running
}

/// Sends `signal` to rank 1 of a job on each route, all at the same time.
fn assert_rank_1_is_named(signal: Signal, heartbeat: f64, deadline: Duration, how: &str) {
    let own = |route| (route, rowferry(&format!("{ENDLESS} -n 2 --collective {route}")));
    let mut jobs = Vec::from(["shm", "pserver", "mpi"].map(own));
    // mpirun itself ends a job whose rank has died, before the others can speak.
    if signal == Signal::STOP {
        let mut outside = command(&format!("{OPEN_MPI} -n 2 --bind-to none"));
        with_rowferry(&mut outside, ENDLESS);
        jobs.push(("shm", outside));
    }
    std::thread::scope(|scope| {
        for (route, mut command) in jobs {
            let job = training(with_heartbeat(&mut command, heartbeat));
            kill_process(*job.descendants().last().unwrap(), signal).unwrap();
            let start = Instant::now();
            scope.spawn(move || {
                let line = job.wait_for("rank 1 on ");
                let waited = start.elapsed();
                assert!(waited < deadline && line.contains(how), "{route}: {waited:?} {line}");
                // rowferry's own mpirun races rank 0 in the same way.
                let may_be_silent = signal == Signal::KILL && route == "mpi";
                let words = if may_be_silent { "error: rank 1" } else { "rank 0 was in " };
                // If rank 1 stops in the middle of an MPI transfer, rank 0 can only exit.
                let stderr = job.finish().failed_with(&[]).stderr;
                let was_stuck = route == "mpi"
                    && stderr.contains("cannot be cancelled, so this process ends: rank 1");
                assert!(was_stuck || stderr.contains(words), "{route}: {stderr}");
            });
        }
    });
}

#[test]
fn a_killed_rank_is_named_within_2_s_on_every_route() {
    assert_rank_1_is_named(
        Signal::KILL,
        DEFAULT_HEARTBEAT,
        FOR_A_DEATH,
        "ended before the job did",
    );
}

#[test]
fn a_frozen_rank_is_named_after_ten_heartbeats_on_every_route() {
    let deadline = for_a_silence(SHORT_HEARTBEAT);
    assert_rank_1_is_named(Signal::STOP, SHORT_HEARTBEAT, deadline, "silent for 3 s; it is frozen");
}

#[test]
#[ignore = "waits out the default silence"]
fn a_frozen_rank_is_named_within_15_s_by_default() {
    let deadline = for_a_silence(DEFAULT_HEARTBEAT);
    assert_rank_1_is_named(
        Signal::STOP,
        DEFAULT_HEARTBEAT,
        deadline,
        "silent for 10 s; it is frozen",
    );
}

#[test]
fn a_cut_cable_is_named_after_ten_heartbeats_with_and_without_mpi() {
    // With two ranks on a host, one relays the other's calls.
    for (has_mpi, ranks) in [(true, 2), (false, 2), (false, 3)] {
        let Some(hosts) = Hosts::create() else { return };
        let mut launcher = hosts.open_mpi(ranks);
        if !has_mpi {
            launcher.env("ROWFERRY_MPI_LIBRARY", "none").env("ROWFERRY_TOKEN", "sesame");
            launcher.env("ROWFERRY_RENDEZVOUS", "north:7164");
        }
        let job = training(with_rowferry(with_heartbeat(&mut launcher, SHORT_HEARTBEAT), ENDLESS));
        hosts.cut_cable();
        let start = Instant::now();
        let line = job.wait_for("error: ");
        assert!(start.elapsed() < for_a_silence(SHORT_HEARTBEAT), "{:?}", start.elapsed());
        assert!(line.contains("rank 1 on south") && line.contains("cut off"), "{line}");
    }
}

/// Rank 1 computes for longer than a silence may last, and then idles until `heartbeats` have passed.
fn assert_a_busy_rank_lives(heartbeat: f64, heartbeats: f64) {
    if is_rank() {
        let job = Job::init().unwrap();
        let start = Instant::now();
        let passed = || start.elapsed().as_secs_f64() / heartbeat;
        while job.rank() == 1 && passed() < heartbeats {
            if passed() > 12.0 {
                std::thread::sleep(Duration::from_millis(100));
            }
        }
        job.barrier().unwrap();
        return job.finish().unwrap();
    }
    let mut launcher = rowferry("run -n 2 --servers 1 --");
    run(this_test_as_ranks(with_heartbeat(&mut launcher, heartbeat))).succeeded();
}

#[test]
fn a_rank_that_is_busy_for_two_silences_is_not_declared_dead() {
    assert_a_busy_rank_lives(SHORT_HEARTBEAT, 21.0);
}

#[test]
#[ignore = "waits for a minute"]
fn a_rank_that_is_busy_for_a_minute_is_not_declared_dead() {
    assert_a_busy_rank_lives(DEFAULT_HEARTBEAT, 61.0);
}
