//! Jobs that other launchers start, on one host and on two.

use std::ffi::{c_int, c_void};
use std::process::Command;
use std::ptr::null_mut;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use rowferry::{Job, ReduceOp};

use crate::support::{
    Hosts, MPICH, OPEN_MPI, Running, command, example, free_address, is_rank, rowferry, run,
    this_test_as_ranks, with_rowferry, workspace,
};
use crate::train::{Log, auc};

#[track_caller]
fn assert_example_runs(launcher: &mut Command, ranks: usize, phrases: &[&str]) {
    let output = run(launcher.arg(example("mpirun"))).succeeded().stdout;
    let sums = format!("{ranks} = {}, and the rows add up to -{ranks}.0", ranks * (ranks + 1) / 2);
    assert_eq!(output.matches("plan for").count(), 1, "{output}");
    assert!(phrases.iter().chain([&&*sums]).all(|phrase| output.contains(phrase)), "{output}");
}

#[test]
fn one_host_gets_shared_memory_under_any_launcher_with_or_without_libmpi() {
    let shared = ["over shared memory, because all ranks are on one host"];
    for launcher in [OPEN_MPI, MPICH] {
        assert_example_runs(&mut command(&format!("{launcher} -n 3")), 3, &shared);
        assert_example_runs(
            command(&format!("{launcher} -n 3")).env("ROWFERRY_MPI_LIBRARY", "none"),
            3,
            &shared,
        );
    }
    let port = free_address().split_off("127.0.0.1:".len());
    let flags =
        format!("--no-python --nproc-per-node 3 --master-addr 127.0.0.1 --master-port {port}");
    assert_example_runs(
        Command::new(workspace().join(".venv/bin/torchrun")).args(flags.split(' ')),
        3,
        &shared,
    );
}

#[test]
fn ranks_started_by_hand_meet_at_a_rendezvous() {
    let address = free_address();
    let rank = |rank: usize, token: &str| {
        let mut command = Command::new(example("mpirun"));
        command.env("ROWFERRY_RANK", rank.to_string()).env("ROWFERRY_SIZE", "2");
        command.env("ROWFERRY_RENDEZVOUS", &address).env("ROWFERRY_TOKEN", token);
        command
    };
    let alone = Running::start(rank(1, "sesame").env("ROWFERRY_TIMEOUT", "1"));
    alone.finish_within(Duration::from_secs(20)).failed_with(&["cannot reach rank 0 at", &address]);

    let first = Running::start(&mut rank(0, "sesame"));
    run(&mut rank(1, "barley")).failed_with(&["refused this token"]);
    run(&mut rank(1, "sesame")).succeeded();
    assert!(first.finish().succeeded().stdout.contains("2 = 3, and the rows add up to -2.0"));
}

/// A shell that runs the words after it with this `ulimit`.
fn with_limit(limit: &str) -> [String; 4] {
    ["sh", "-c", &format!("ulimit {limit}; exec \"$@\""), "sh"].map(str::to_owned)
}

fn limited(limit: &str, arguments: &str) -> Command {
    let mut shell = command("env");
    with_rowferry(shell.args(with_limit(limit)), arguments).env("ROWFERRY_TIMEOUT", "60");
    shell
}

#[test]
fn a_job_with_more_connections_than_the_soft_limit_of_open_files_runs() {
    // The launcher needs 48 descriptors for these ranks, and each rank 30 for its peers.
    let mut launcher = limited("-Sn 24", "run -n 16 --");
    assert_example_runs(launcher.args(with_limit("-Sn 24")), 16, &["16 shards"]);

    let address = free_address();
    let server = Running::start(&mut limited("-Sn 20", &format!("serve --listen {address}")));
    server.wait_for("listening on");
    let mut launcher = rowferry(&format!("run -n 16 --timeout 60 --connect {address} --"));
    assert_example_runs(&mut launcher, 16, &["1 running server"]);
}

#[test]
fn a_job_too_large_for_the_hard_limit_of_open_files_says_so() {
    let advice = ["open files in this process, which may have 36", "ulimit -Hn"];
    run(&mut limited("-n 36", "run -n 4 -- true")).failed_with(&advice);
    run(rowferry("run -n 4 --").args(with_limit("-n 36")).arg(example("mpirun")))
        .failed_with(&advice);
}

#[test]
fn two_hosts_with_two_ranks_each_train_like_one_host() {
    let Some(hosts) = Hosts::create() else { return };
    let log = Log::new();
    let one_host = log.train("-n 4");
    let train = |launcher: &mut Command| run(with_rowferry(launcher, &log.arguments()));

    for mut launcher in [hosts.open_mpi(4), hosts.mpich(4)] {
        let finished = train(&mut launcher);
        for phrase in ["4 workers on 2 hosts", "and MPI between hosts", "and gRPC between hosts"] {
            assert!(finished.stderr.contains(phrase), "{finished:#?}");
        }
        let report = finished.json().remove(0);
        assert_eq!((&report["collective"], &report["rows"]), (&"mpi".into(), &one_host["rows"]));
        assert!((auc(&report) - auc(&one_host)).abs() < 0.002, "{report} {one_host}");
    }

    let mut without_mpi = hosts.open_mpi(4);
    train(without_mpi.env("ROWFERRY_MPI_LIBRARY", "none")).failed_with(&["ROWFERRY_RENDEZVOUS"]);
    let mut without_mpi = hosts.open_mpi(4);
    without_mpi.env("ROWFERRY_MPI_LIBRARY", "none").env("ROWFERRY_TOKEN", "sesame");
    let report = train(without_mpi.env("ROWFERRY_RENDEZVOUS", "north:7164")).json().remove(0);
    assert_eq!(
        (&report["collective"], &report["digest"]),
        (&"pserver".into(), &one_host["digest"])
    );

    train(hosts.open_mpi(4).env("ROWFERRY_COLLECTIVE", "shm")).failed_with(&["on 2 hosts"]);
    train(hosts.open_mpi(4).env("ROWFERRY_IFNAME", "ib0")).failed_with(&["\"ib0\"", "eth0"]);
}

#[test]
fn the_command_starts_open_mpi_itself_when_asked_for_mpi() {
    let log = Log::new();
    let shared = log.train("-n 3");
    let by_mpi = log.train("-n 3 --servers 1 --collective mpi");
    assert_eq!((&by_mpi["collective"], &by_mpi["servers"]), (&"mpi".into(), &1.into()));
    assert!((auc(&by_mpi) - auc(&shared)).abs() < 0.002, "{by_mpi} {shared}");
}

#[test]
fn run_starts_either_mpirun_and_says_what_is_missing_without_one() {
    let launcher = |mpirun| {
        let mut command = rowferry("run -n 2 --collective mpi --");
        command.env("ROWFERRY_MPIRUN", mpirun);
        command
    };
    for mpirun in [OPEN_MPI, MPICH] {
        assert_example_runs(&mut launcher(mpirun), 2, &["allreduce over MPI"]);
    }
    run(launcher("absent").arg("true")).failed_with(&["install Open MPI or MPICH"]);
    run(launcher(OPEN_MPI).arg(example("mpirun")).env("ROWFERRY_MPI_LIBRARY", "none"))
        .failed_with(&["has no MPI"]);
}

#[test]
fn a_launcher_with_the_library_of_another_mpi_is_refused() {
    for (launcher, library, name) in
        [(MPICH, "libmpi.so.40", "Open MPI v"), (OPEN_MPI, "libmpich.so.12", "MPICH ")]
    {
        let mut command = command(&format!("{launcher} -n 2"));
        let finished = run(command.arg(example("mpirun")).env("ROWFERRY_MPI_LIBRARY", library));
        assert!(
            !finished.failed_with(&["of 2, but the MPI library", name]).stdout.contains("plan")
        );
    }
}

#[test]
fn a_process_that_mpi_sees_as_alone_does_not_train_as_one_of_four() {
    let mut lone_rank = command("env MPI_LOCALRANKID=0 MPI_LOCALNRANKS=4 PMI_RANK=0 PMI_SIZE=4");
    run(with_rowferry(&mut lone_rank, "train --demo")).failed_with(&[
        "rank 0 of 4",
        "MPICH",
        "a job of 1",
    ]);
}

#[test]
fn under_another_launcher_the_flags_that_start_processes_are_refused() {
    for flags in ["train --demo -n 2", "train --demo --servers 1", "run -n 2 -- true"] {
        run(with_rowferry(&mut command(&format!("{OPEN_MPI} -n 2")), flags))
            .failed_with(&["--connect"]);
    }
}

#[test]
#[allow(unsafe_code)]
fn open_mpi_that_the_program_started_is_joined_and_left_running() {
    if !is_rank() {
        for level in ["0", "3"] {
            let mut launcher =
                command(&format!("env ROWFERRY_COLLECTIVE=mpi LEVEL={level} {OPEN_MPI} -n 2"));
            run(this_test_as_ranks(&mut launcher)).succeeded();
        }
        return;
    }
    type Init = unsafe extern "C" fn(*mut c_void, *mut c_void, c_int, *mut c_int) -> c_int;
    type Barrier = unsafe extern "C" fn(*const c_void) -> c_int;
    // SAFETY: these are the signatures of Open MPI's functions, and the library stays loaded.
    unsafe {
        let library = Library::open(Some("libmpi.so.40"), RTLD_NOW | RTLD_GLOBAL).unwrap();
        let level = std::env::var("LEVEL").unwrap().parse().unwrap();
        assert_eq!(
            library.get::<Init>(b"MPI_Init_thread").unwrap()(null_mut(), null_mut(), level, &mut 0),
            0
        );
        for _ in 0..2 {
            let job = Job::init().unwrap();
            assert_eq!(
                job.start_allreduce(vec![job.rank() as i32 + 1], ReduceOp::Sum).wait().unwrap(),
                [3]
            );
            job.finish().unwrap();
            let world = *library.get::<*const c_void>(b"ompi_mpi_comm_world").unwrap();
            assert_eq!(library.get::<Barrier>(b"MPI_Barrier").unwrap()(world), 0);
        }
        assert_eq!(library.get::<unsafe extern "C" fn() -> c_int>(b"MPI_Finalize").unwrap()(), 0);
        std::mem::forget(library);
    }
}

#[test]
fn a_dry_run_prints_the_plan_and_starts_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let marker = folder.path().join("ran");
    let cases = [
        ("auto", ["over shared memory", "3 × [\"touch\""]),
        ("mpi", ["over MPI", "\"--bind-to\", \"none\""]),
    ];
    for (collective, phrases) in cases {
        let mut command =
            rowferry(&format!("run -n 3 --servers 2 --collective {collective} --dry-run -- touch"));
        let output = run(command.arg(&marker)).succeeded().stdout;
        assert!(
            phrases.iter().chain(&["3 workers", "2 servers"]).all(|phrase| output.contains(phrase)),
            "{output}"
        );
    }
    assert!(!marker.exists());
}

#[test]
fn the_doctor_warns_only_when_mpirun_has_pinned_a_rank() {
    let doctor = |binding| {
        let mut launcher = command(&format!("{OPEN_MPI} -n 1 --bind-to {binding}"));
        run(with_rowferry(&mut launcher, "doctor")).succeeded().stdout
    };
    let pinned = doctor("hwthread");
    let free = doctor("none");
    assert!(
        pinned.contains("rank 0 is pinned to one core") && pinned.contains("--bind-to none"),
        "{pinned}"
    );
    assert!(
        !free.contains("warning") && free.contains("Open MPI v") && free.contains("SIMD"),
        "{free}"
    );
    let bare = run(rowferry("doctor").env("ROWFERRY_MPI_LIBRARY", "none").env("PATH", ""))
        .succeeded()
        .stdout;
    assert!(bare.contains("mpirun         none") && bare.contains("over shared memory"), "{bare}");
}

#[test]
fn the_allreduce_benchmark_checks_its_sums_at_every_size() {
    let records = run(&mut rowferry("bench allreduce --json")).json();
    let cases = records
        .iter()
        .map(|record| format!("{} {} {}", record["bytes"], record["buffers"], record["correct"]));
    let expected = [4096, 65_536, 1 << 20, 16 << 20, 64 << 20]
        .map(|bytes| ["private", "shared"].map(|kind| format!("{bytes} \"{kind}\" true")));
    assert_eq!(cases.collect::<Vec<_>>(), expected.as_flattened());
}
