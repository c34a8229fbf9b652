//! A job with two replicas outlives its servers, and loses no step with a worker.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use rowferry::{Job, Reader, Result, Table};
use rowferry_kernels::mix64;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::serve::{Fleet, table};
use crate::support::{Finished, Hosts, Running, binary, rowferry, run};
use crate::train::Log;

const SAFE: &str = "the job is safe again";
const STEPS_PER_EPOCH: u64 = 8;
/// Rows come and go, so a copy must carry their ages and counts too.
const MODEL: &str = "--min-count 2 --max-age 5 --checkpoint-every 50";

fn arguments(log: &Log, epochs: u64, flags: &str) -> String {
    let arguments = log.arguments().replace("--epochs 3", &format!("--epochs {epochs}"));
    format!("{arguments} {MODEL} {flags}")
}

/// A run that goes on until it is stopped.
fn endless(log: &Log, out: &Path, flags: &str) -> Running {
    let flags = format!("--replicas 2 --out {} {flags}", out.display());
    let job = Running::start(
        rowferry(&arguments(log, 1_000_000, &flags)).env("ROWFERRY_HEARTBEAT", "0.3"),
    );
    job.wait_for("epoch 2");
    job
}

fn number_after(phrase: &str, text: &str) -> u64 {
    let (_, rest) = text.rsplit_once(phrase).unwrap_or_else(|| panic!("no {phrase:?} in:\n{text}"));
    rest.split(|it: char| !it.is_ascii_digit()).next().unwrap().parse().unwrap()
}

/// Finishes the run that has stopped, and compares it with one that nothing has disturbed.
fn assert_is_unbroken(log: &Log, out: &Path, stopped: &Finished, workers: usize) {
    let epochs = number_after("stopped after step ", &stopped.stderr) / STEPS_PER_EPOCH + 1;
    let digest = |flags: String| {
        let mut train = rowferry(&arguments(log, epochs, &format!("-n {workers} {flags}")));
        Running::start(&mut train).finish_within(Duration::from_secs(900)).json()[0]["digest"]
            .clone()
    };
    let fresh = TempDir::new().unwrap();
    let unbroken = digest(format!("--out {}", fresh.path().display()));
    assert_eq!(digest(format!("--resume --out {}", out.display())), unbroken);
}

fn stop(job: Running) -> Finished {
    kill_process(job.pid(), Signal::INT).unwrap();
    job.finish()
}

/// The process of a rank, or of the server whose number is that less the workers.
fn process(job: &Running, number: u64) -> Pid {
    let variable = format!("\0ROWFERRY_RANK={number}\0");
    let is_it = |pid: &Pid| {
        let environment =
            fs::read(format!("/proc/{}/environ", pid.as_raw_pid())).unwrap_or_default();
        String::from_utf8_lossy(&environment).contains(&variable)
    };
    job.descendants().into_iter().find(is_it).unwrap()
}

/// Does `harm`, and waits until every shard has two copies again.
fn outlive(job: &Running, harm: impl FnOnce()) {
    let before = job.wait_until(|_| true).matches(SAFE).count();
    harm();
    job.wait_until(|log| {
        log.matches(SAFE).count() > before && log.rfind(SAFE) > log.rfind("with one copy")
    });
}

fn lose_servers(faults: u64, flags: &str) {
    let (log, out) = (Log::of_24_steps(), TempDir::new().unwrap());
    let job = endless(&log, out.path(), &format!("-n 2 --servers 3 {flags}"));
    let workers = [0, 1].map(|rank| process(&job, rank));
    for bits in (0..faults).map(|fault| mix64(faults << 16 | fault)) {
        std::thread::sleep(Duration::from_millis(bits % 100));
        let signal = if bits >> 8 & 1 == 0 { Signal::KILL } else { Signal::STOP };
        outlive(&job, || kill_process(process(&job, 2 + (bits >> 16) % 3), signal).unwrap());
    }
    assert_eq!([0, 1].map(|rank| process(&job, rank)), workers);
    let stopped = stop(job);
    assert!(!stopped.stderr.contains("restart"), "{stopped:#?}");
    assert_is_unbroken(&log, out.path(), &stopped, 2);
}

#[test]
fn servers_that_die_or_freeze_are_replaced_and_no_bit_changes() {
    lose_servers(6, "");
    lose_servers(3, "--collective pserver");
    let dir = TempDir::new().unwrap();
    lose_servers(3, &format!("--max-memory 120KB --spill-dir {}", dir.path().display()));
}

#[test]
#[ignore = "takes minutes"]
fn so_are_200_of_them() {
    lose_servers(200, "");
}

#[test]
fn a_run_that_validates_goes_back_to_weights_that_a_lost_server_had_stashed() {
    // There is nothing to learn, so the later epochs do worse.
    let log = Log::edited(|line, text| format!("{}{}", mix64(line) % 2, &text[1..]));
    let train = format!(
        "train {} --label click --json --batch 2 --norm none --epochs 4 --row-lr 0.9 --max-memory 20KB --when-full evict",
        log.path().display()
    );
    let unbroken = run(&mut rowferry(&format!("{train} --servers 2")));
    assert!(unbroken.stderr.contains("back to"), "{unbroken:#?}");
    let expected = &unbroken.json()[0];
    let job = Running::start(&mut rowferry(&format!("{train} --replicas 2")));
    job.wait_for("validation");
    for server in [1, 2] {
        outlive(&job, || kill_process(process(&job, server), Signal::KILL).unwrap());
    }
    assert_eq!(job.finish().json()[0]["digest"], expected["digest"]);
}

#[test]
fn the_loss_of_both_copies_is_named_and_the_job_restarts_from_its_checkpoint() {
    let (log, out) = (Log::of_24_steps(), TempDir::new().unwrap());
    let job = endless(&log, out.path(), "--max-restarts 1");
    job.wait_for("epoch 9");
    let servers = [1, 2].map(|server| process(&job, server));
    for signal in [Signal::STOP, Signal::KILL] {
        servers.iter().for_each(|&server| kill_process(server, signal).unwrap());
    }
    assert!(job.wait_for("restart 1 of 1").contains("both copies of shard"));
    job.wait_until(|log| log.split_once("resuming after").is_some_and(|it| it.1.contains("epoch")));
    assert_is_unbroken(&log, out.path(), &stop(job), 1);
}

#[test]
fn a_lost_worker_costs_no_committed_step() {
    let (log, out) = (Log::of_24_steps(), TempDir::new().unwrap());
    let job = endless(&log, out.path(), "-n 3 --max-restarts 4");
    let mut last_saved = 0;
    let losses = [(1, Signal::KILL), (0, Signal::KILL), (0, Signal::STOP)];
    for (restarts, (rank, signal)) in (1..).zip(losses) {
        let epoch = number_after("epoch ", &job.wait_until(|_| true));
        // A host takes a server with it.
        if restarts == 2 {
            kill_process(process(&job, 3), Signal::KILL).unwrap();
        }
        kill_process(process(&job, rank), signal).unwrap();
        let log = job.wait_until(|log| {
            log.matches("resuming after").count() == restarts
                && log.rfind("epoch ") > log.rfind("resuming after")
        });
        assert_eq!(log.matches("a worker is lost; saved step").count(), restarts, "{log}");
        let saved = number_after("saved step ", &log);
        assert!(saved >= (epoch - 1) * STEPS_PER_EPOCH && saved > last_saved, "{log}");
        assert_eq!(number_after("resuming after step ", &log), saved);
        last_saved = saved;
    }
    assert_is_unbroken(&log, out.path(), &stop(job), 3);
}

#[test]
fn a_job_may_go_on_with_fewer_workers() {
    let (log, out) = (Log::of_24_steps(), TempDir::new().unwrap());
    let job = endless(&log, out.path(), "-n 3 --min-workers 2 --max-restarts 2");
    for restarts in [1, 2] {
        kill_process(process(&job, 1), Signal::KILL).unwrap();
        job.wait_until(|log| {
            log.matches("plan for 2 workers").count() == restarts
                && log.rfind("epoch ") > log.rfind("plan for")
        });
    }
    assert!(stop(job).stderr.contains("restart 1 of 2 with 2 workers"));
}

#[test]
fn a_cut_link_between_hosts_is_outlived_and_mended() {
    let Some(hosts) = Hosts::create() else { return };
    let (log, out) = (Log::of_24_steps(), TempDir::new().unwrap());
    let program = binary().display().to_string();
    let root = out.path().display();
    let serve = |host| {
        let flags =
            format!("--listen 0.0.0.0:7164 --allow-unauthenticated --checkpoint-root {root}");
        let server = Running::start(&mut hosts.on(host, &format!("exec {program} serve {flags}")));
        server.wait_for("listening on");
        server
    };
    let _servers = [serve(0), serve(1)];
    let flags = format!("--replicas 2 --connect north:7164,south:7164 --out {root}/run");
    let mut train = hosts.on(0, &format!("exec {program} {}", arguments(&log, 1_000_000, &flags)));
    let job = Running::start(train.env("ROWFERRY_HEARTBEAT", "0.3"));
    job.wait_for("epoch 2");
    outlive(&job, || {
        hosts.cut_cable();
        job.wait_until(|log| {
            log.matches("with one copy").count() == 2
                && log.rfind("epoch ") > log.rfind("with one copy")
        });
        hosts.mend_cable();
    });
    assert_is_unbroken(&log, &out.path().join("run"), &stop(job), 1);
}

fn replicated(fleet: &Fleet) -> Result<(Job, Table)> {
    let job = Job::builder().connect(fleet.servers()).replicas(2).init()?;
    let rows = table(&job, "rows", 1)?;
    Ok((job, rows))
}

const IDS: [u64; 8] = [0, 1, 2, 3, 500, 600, 700, 1023];

/// Adds 1 to each row.
fn step(job: &Job, table: &Table) -> Result<()> {
    let rows = table.prefetch(&IDS)?.wait()?;
    let mut step = job.step(1.0)?;
    step.rows(&rows, &[-1.0; IDS.len()])?;
    step.commit(0.0).and_then(|()| job.flush())
}

fn copies(fleet: &Fleet) -> Value {
    fleet.tables("list --json").json()[0]["copies"].clone()
}

fn wait_for_two_copies(fleet: &Fleet) {
    let start = Instant::now();
    while copies(fleet) != serde_json::json!(["two", "two"]) {
        assert!(start.elapsed() < Duration::from_secs(60), "{}", copies(fleet));
    }
}

#[test]
fn a_server_that_wakes_up_late_answers_nobody_with_old_rows() -> Result<()> {
    let fleet = Fleet::start(&["", ""]);
    let (job, rows) = replicated(&fleet)?;
    step(&job, &rows)?;
    let reader = Reader::connect(&fleet.servers())?;
    assert_eq!(reader.lookup("rows", &IDS)?, [1.0; 8]);
    assert!(fleet.metrics(1).contains("rowferry_replica_copies{replica=\"1\",table=\"rows\"} 2"));

    kill_process(fleet.processes[0].pid(), Signal::STOP).unwrap();
    step(&job, &rows)?;
    step(&job, &rows)?;
    assert!(fleet.metrics(1).contains("rowferry_replica_copies{replica=\"1\",table=\"rows\"} 1"));
    job.finish()?;
    kill_process(fleet.processes[0].pid(), Signal::CONT).unwrap();
    assert_eq!(reader.lookup("rows", &IDS)?, [3.0; 8]);

    let (job, rows) = replicated(&fleet)?;
    step(&job, &rows)?;
    wait_for_two_copies(&fleet);
    kill_process(fleet.processes[1].pid(), Signal::KILL).unwrap();
    step(&job, &rows)?;
    assert_eq!(reader.lookup("rows", &IDS)?, [5.0; 8]);
    assert!(fleet.tables("list").succeeded().stdout.contains("shard 1 has only one copy"));
    job.finish()
}

#[test]
fn later_jobs_go_on_with_the_newest_copy_also_after_the_servers_were_stopped() -> Result<()> {
    let root = TempDir::new().unwrap();
    let flags = format!("--checkpoint-root {}", root.path().display());
    let mut fleet = Fleet::start(&[&flags, &flags]);
    let (job, rows) = replicated(&fleet)?;
    step(&job, &rows)?;
    kill_process(fleet.processes[0].pid(), Signal::TERM).unwrap();
    fleet.processes[0].wait_for("stopped");
    step(&job, &rows)?;
    job.finish()?;
    kill_process(fleet.processes[1].pid(), Signal::TERM).unwrap();
    (0..2).for_each(|server| fleet.restart(server, &flags));

    assert_eq!(Reader::connect(&fleet.servers())?.lookup("rows", &IDS)?, [2.0; 8]);
    let refusal = table(&fleet.job(), "rows", 1).unwrap_err().to_string();
    assert!(refusal.contains("newer rows") && refusal.contains("--replicas 2"), "{refusal}");
    let (job, rows) = replicated(&fleet)?;
    step(&job, &rows)?;
    wait_for_two_copies(&fleet);
    kill_process(fleet.processes[1].pid(), Signal::KILL).unwrap();
    fleet.restart(1, &flags);
    step(&job, &rows)?;
    wait_for_two_copies(&fleet);
    assert!(
        fleet.metrics(1).contains("rowferry_replica_copied_bytes_total{direction=\"received\"}")
    );
    // The map follows the copy by a moment.
    step(&job, &rows)?;
    job.finish()?;

    // Copies that were left alike are not made again.
    let (job, rows) = replicated(&fleet)?;
    assert_eq!(copies(&fleet), serde_json::json!(["two", "two"]));
    step(&job, &rows)?;
    job.finish()?;
    fleet.tables(&format!("save {}/saved", root.path().display())).succeeded();

    let job = fleet.job();
    step(&job, &table(&job, "rows", 1)?)?;
    job.finish()?;
    assert_eq!(copies(&fleet), serde_json::json!(["one", "one"]));
    assert_eq!(Reader::connect(&fleet.servers())?.lookup("rows", &IDS)?, [7.0; 8]);
    fleet.tables("drop rows").succeeded();
    assert_eq!(fleet.tables("list").succeeded().stdout, "");
    Ok(())
}

#[test]
fn copies_that_a_job_with_one_replica_has_left_behind_are_never_read() -> Result<()> {
    let mut fleet = Fleet::start(&["", ""]);
    let (job, rows) = replicated(&fleet)?;
    step(&job, &rows)?;
    job.finish()?;
    let job = fleet.job();
    step(&job, &table(&job, "rows", 1)?)?;
    job.finish()?;

    kill_process(fleet.processes[0].pid(), Signal::KILL).unwrap();
    for is_back in [false, true] {
        if is_back {
            fleet.restart(0, "");
        }
        let read = Reader::connect(&fleet.servers()).and_then(|it| it.lookup("rows", &IDS));
        assert!(read.unwrap_err().to_string().contains("out of date"));
        assert!(fleet.tables("list").stdout.contains("known to be up to date"));
    }
    assert!(replicated(&fleet).unwrap_err().to_string().contains("lost its rows"));
    Ok(())
}

#[test]
fn either_copy_knows_its_checkpoint_and_the_one_that_stayed_up_is_read() -> Result<()> {
    let (log, root) = (Log::of_24_steps(), TempDir::new().unwrap());
    let flags = format!("--checkpoint-root {}", root.path().display());
    let mut fleet = Fleet::start(&[&flags, &flags]);
    let train = format!("--replicas 2 {}", fleet.flags());
    let [first, second] = ["first", "second"].map(|name| root.path().join(name));
    run(&mut log.saving_to(&first, &train)).succeeded();
    assert!(fleet.tables("accept embeddings").succeeded().stdout.contains("lost nothing"));
    assert_eq!(copies(&fleet), serde_json::json!(["two", "two"]));
    kill_process(fleet.processes[0].pid(), Signal::KILL).unwrap();
    fleet.restart(0, &flags);
    run(&mut log.saving_to(&second, &format!("{train} --init {}", first.display()))).succeeded();
    fleet.tables("drop embeddings").succeeded();

    let (job, rows) = replicated(&fleet)?;
    step(&job, &rows)?;
    kill_process(fleet.processes[0].pid(), Signal::TERM).unwrap();
    fleet.restart(0, &flags);
    assert_eq!(Reader::connect(&fleet.servers())?.lookup("rows", &IDS)?, [1.0; 8]);
    job.finish()
}

#[test]
fn what_cannot_have_two_replicas_is_refused() {
    let refusal = |flags: &str| run(&mut rowferry(&format!("train --demo --replicas 2 {flags}")));
    refusal("--servers 1").failed_with(&["at least 2 servers"]);
    refusal(&Fleet::start(&[""]).flags()).failed_with(&["two different servers"]);
    let evicting = Fleet::start(&["", "--max-memory 1GB --when-full evict"]);
    refusal(&evicting.flags()).failed_with(&["would lose different rows"]);
    let flags = evicting.flags();
    drop(evicting.processes);
    refusal(&flags).failed_with(&["cannot be reached"]);
    assert!(Job::builder().replicas(2).init().unwrap_err().to_string().contains("rowferry run"));
}
