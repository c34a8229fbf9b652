//! MPIs other than Debian's two: MVAPICH's launcher, Cray's names and the standard ABI.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::conformance::check_values;
use crate::support::{
    MPICH, Running, command, example, is_rank, run, skip, this_test_as_ranks, with_rowferry,
    workspace,
};

#[test]
fn the_ranks_of_mpirun_rsh_are_one_job() {
    let rank = |rank: usize| {
        let mut command = command(&format!(
            "env MV2_COMM_WORLD_RANK={rank} MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_RANK={rank} \
             MV2_COMM_WORLD_LOCAL_SIZE=2 MPIRUN_ID={}",
            std::process::id()
        ));
        command.arg(example("mpirun"));
        command
    };
    let ranks = [0, 1].map(|n| Running::start(rank(n).env("ROWFERRY_MPI_LIBRARY", "none")));
    let [first, _] = ranks.map(|rank| rank.finish().succeeded());
    assert!(first.stdout.contains("plan for 2 workers"), "{first:#?}");
    // This MPICH does not speak that launcher's protocol.
    run(&mut rank(0)).failed_with(&["rank 0 of 2", "a job of 1"]);
}

/// Builds a library that is the system's MPICH but for `source`.
fn build_on_mpich(library: &Path, source: &str) {
    let file = library.with_extension("c");
    std::fs::write(&file, source).unwrap();
    let mut compiler = command("cc -shared -fPIC -o");
    run(compiler.args([library, &file]).args(["-Wl,--no-as-needed", "-l:libmpich.so.12"]))
        .succeeded();
}

fn doctor_under_mpich() -> Command {
    let mut launcher = command(&format!("{MPICH} -n 2"));
    with_rowferry(&mut launcher, "doctor").env("ROWFERRY_COLLECTIVE", "mpi");
    launcher
}

#[test]
fn crays_libraries_are_found_by_their_names() {
    let source = r#"#include <stdio.h>
        int MPI_Get_library_version(char *text, int *length) {
          *length = sprintf(text, "MPI VERSION    : CRAY MPICH version 8.1.28\n");
          return 0;
        }"#;
    for name in ["libmpi_cray.so.12", "libmpi_gnu.so.12", "libmpi_gnu_123.so.12"] {
        let folder = TempDir::new().unwrap();
        build_on_mpich(&folder.path().join(name), source);
        let found = run(doctor_under_mpich().env("LD_LIBRARY_PATH", folder.path())).succeeded();
        assert!(found.stdout.contains("CRAY MPICH version 8.1.28"), "{name}: {found:#?}");
    }
}

#[test]
fn a_draft_of_the_standard_abi_or_a_later_version_is_refused() {
    let later =
        "int MPI_Abi_get_version(int *major, int *minor) { *major = 2; return *minor = 0; }";
    let folder = TempDir::new().unwrap();
    for (name, source) in [("libmpi_abi.so.0", "int draft;"), ("libmpi_abi.so.2", later)] {
        let library = folder.path().join(name);
        build_on_mpich(&library, source);
        run(doctor_under_mpich().env("ROWFERRY_MPI_LIBRARY", library))
            .failed_with(&[name, "does not have version 1 of MPI's standard ABI"]);
    }
}

#[test]
fn mpich_5_gives_the_right_values_through_the_standard_abi_and_its_own() {
    if is_rank() {
        return check_values();
    }
    let mpich = workspace().join(".venv/mpich");
    if !mpich.exists() {
        return skip("scripts/install-test-tools has not installed MPICH 5");
    }
    for library in ["libmpi_abi.so.1", "libmpi.so.12"] {
        let mut launcher = command("env ROWFERRY_COLLECTIVE=mpi");
        launcher.arg(mpich.join("bin/mpiexec")).args(["-n", "2"]);
        launcher.env("ROWFERRY_MPI_LIBRARY", mpich.join("lib").join(library));
        let said = run(this_test_as_ranks(&mut launcher)).succeeded().stderr;
        assert!(said.contains("allreduce over MPI"), "{said}");
    }
}
