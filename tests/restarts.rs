//! Kill or stop a job at any moment, and it ends with the same bits.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rowferry::{Initializer, Job, Optimizer};
use rustix::process::{Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::support::{
    Running, assert_all_end, command, is_rank, rowferry, run, this_test_as_ranks,
};
use crate::train::Log;

const SOON: Duration = Duration::from_secs(10);

/// Waits until a save has begun, and says whether one did.
fn catch_a_save(out: &Path, timeout: Duration) -> bool {
    let start = Instant::now();
    let is_writing = |entry: std::fs::DirEntry| entry.path().extension().is_some();
    while !std::fs::read_dir(out).into_iter().flatten().flatten().any(is_writing) {
        if start.elapsed() > timeout {
            return false;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    true
}

/// `FAULT_ROUNDS=200` runs more rounds, and `--nocapture` shows what they hit.
#[test]
fn a_job_that_is_killed_at_random_ends_with_the_digest_of_an_unbroken_one() {
    let rounds = std::env::var("FAULT_ROUNDS").map_or(8, |text| text.parse().unwrap());
    let log = Log::new();
    let model =
        "-n 2 --batch 32 --dim 4 --hidden 8 --min-count 2 --max-age 40 --checkpoint-every 3";
    let start = Instant::now();
    let unbroken = run(&mut log.saving_to(TempDir::new().unwrap().path(), model)).json().remove(0);
    let whole = start.elapsed();
    let mut span = whole;
    let mut restarted = 0;
    let mut in_saves = 0;
    for seed in 0.. {
        let mut random = SmallRng::seed_from_u64(seed);
        let out = TempDir::new().unwrap();
        let servers = random.random_range(0..3);
        let route = ["shm", "pserver"][random.random_range(0..2)];
        let flags = format!("{model} --servers {servers} --collective {route} --max-restarts 2");
        let launcher = Running::start(&mut log.saving_to(out.path(), &flags));
        let mut is_in_save = false;
        for _ in 0..random.random_range(1..=2) {
            std::thread::sleep(span.mul_f64(random.random_range(0.0..0.7)));
            let processes = launcher.descendants();
            let victim = processes.get(random.random_range(0..2 + servers));
            is_in_save |= seed % 2 == 1 && victim.is_some() && catch_a_save(out.path(), span);
            if let Some(&victim) = victim {
                let _ = kill_process(victim, Signal::KILL);
            }
        }
        let finished = launcher.finish();
        let has_restarted = finished.stderr.contains("restart 1 of 2");
        assert!(!has_restarted || finished.stderr.contains("SIGKILL"), "{finished:#?}");
        assert!(!finished.stderr.contains("warning"), "{finished:#?}");
        assert_eq!(finished.json().last().unwrap()["digest"], unbroken["digest"], "seed {seed}");
        run(rowferry("inspect").arg(out.path())).succeeded();

        // A round counts only if a kill came before the job's end. One can also miss by coming
        // before the job's start, so the span must not shrink for ever.
        if !has_restarted {
            span = if span > whole / 4 { span.mul_f64(0.9) } else { whole };
        }
        restarted += u64::from(has_restarted);
        in_saves += u64::from(has_restarted && is_in_save);
        if restarted >= rounds && in_saves > 0 {
            return println!(
                "{restarted} of {} rounds restarted, {in_saves} from a save",
                seed + 1
            );
        }
        assert!(
            seed < 5 * rounds + 20,
            "only {restarted} rounds restarted, {in_saves} from a save"
        );
    }
}

#[test]
fn a_signal_saves_and_prints_a_command_that_resumes() {
    let log = Log::new();
    // Whom the signal goes to: the whole group, as from a terminal, or just the launcher.
    let cases = [
        ("-n 1", Signal::INT, true),
        ("-n 2 --servers 1", Signal::INT, true),
        ("-n 2", Signal::TERM, false),
        ("-n 2 --collective mpi", Signal::TERM, true),
    ];
    for (job, signal, is_for_all) in cases {
        let folder = TempDir::new().unwrap();
        let flags = format!("{job} --model fm --batch 4");
        let mut train = log.saving_to(&folder.path().join("it's out"), &flags);
        let launcher = Running::start(train.process_group(0));
        launcher.wait_for("plan for");
        let kill = if is_for_all { kill_process_group } else { kill_process };
        kill(launcher.pid(), signal).unwrap();
        // `timeout` sends its signal twice.
        std::thread::sleep(Duration::from_millis(2));
        let _ = kill(launcher.pid(), signal);
        let stopped = launcher.finish().failed_with(&["which is saved; to resume, run:"]);
        assert_eq!((stopped.code, &*stopped.stdout), (Some(128 + signal.as_raw()), ""));

        let line =
            stopped.stderr.lines().find_map(|line| line.strip_prefix("  rowferry ")).unwrap();
        let mut shell = command("sh -c");
        let resumed = run(shell.arg(format!("exec \"$0\" {line}")).arg(crate::support::binary()));
        assert!(resumed.stderr.contains("resuming after step"), "{resumed:#?}");
        assert_eq!(resumed.json()[0]["digest"], log.train(&flags)["digest"], "{job}");
    }
}

fn with_folder<'a>(launcher: &'a mut Command, out: &TempDir) -> &'a mut Command {
    this_test_as_ranks(launcher).env("OUT", out.path())
}

#[test]
fn a_second_signal_ends_the_job_at_once() {
    if is_rank() {
        let job = Job::init().unwrap();
        let builder = job.checkpoints(std::env::var("OUT").unwrap());
        let _checkpoints = builder.stop_on_signal(true).open().unwrap();
        eprintln!("in a long step");
        return std::thread::sleep(Duration::from_secs(600));
    }
    for launcher in [&mut rowferry("run -n 2 --max-restarts 3 --"), &mut command("env")] {
        let out = TempDir::new().unwrap();
        let launcher = Running::start(with_folder(launcher, &out).process_group(0));
        launcher.wait_for("in a long step");
        let processes = [launcher.descendants(), vec![launcher.pid()]].concat();
        kill_process_group(launcher.pid(), Signal::TERM).unwrap();
        std::thread::sleep(Duration::from_secs(1));
        assert!(launcher.is_alive() && launcher.descendants().len() + 1 == processes.len());
        kill_process_group(launcher.pid(), Signal::TERM).unwrap();
        assert!(!launcher.finish_within(SOON).stderr.contains("restart"));
        assert_all_end(&processes, Duration::ZERO);
    }
}

#[test]
fn a_program_that_panics_is_restarted_as_often_as_allowed_and_resumes() {
    if is_rank() {
        let job = Job::init().unwrap();
        let mut checkpoints = job.checkpoints(std::env::var("OUT").unwrap()).open().unwrap();
        let table = job.table("w", 1).initializer(Initializer::constant(0.0));
        let table = table.optimizer(Optimizer::sgd(1.0)).build().unwrap();
        let first = checkpoints.load(&mut []).unwrap().map_or(0, |saved| saved.step);
        for number in first + 1..=5 {
            let rows = table.prefetch(&[7]).unwrap().wait().unwrap();
            let mut step = job.step(1.0).unwrap();
            step.rows(&rows, &[-(number as f32)]).unwrap();
            step.commit(0.0).unwrap();
            assert!(job.rank() == 0 || number < first + 3, "out of cheese");
            checkpoints.save(number, &[], b"").unwrap();
        }
        assert_eq!(table.prefetch(&[7]).unwrap().wait().unwrap().expand(), [15.0]);
        return job.finish().unwrap();
    }
    let attempt = |restarts: u32| {
        let mut launcher = rowferry(&format!("run -n 2 --max-restarts {restarts} --"));
        run(with_folder(&mut launcher, &TempDir::new().unwrap()))
    };
    attempt(1).failed_with(&["restart 1 of 1", "error: rank 1 on "]);
    let said = attempt(2).succeeded().stderr;
    assert!(
        said.contains("restart 2 of 2, from the newest good checkpoint, because rank 1"),
        "{said}"
    );
}
