//! Running the command, and test code as the ranks of a job.

mod file_system;
mod gpus;
mod hosts;
mod process;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use file_system::{OBJECT_STORE, Quirk, with_quirks};
pub use gpus::{
    Simulator, is_simulated, python_environment, rowferry_on_gpus, run_on_nccl, with_real_nvrtc,
};
pub use hosts::Hosts;
pub use process::{Finished, Running, assert_all_end};

const RANK_MARKER: &str = "TEST_IS_RANK";

/// The command. The GPU checks run on a machine that has it elsewhere.
pub fn binary() -> PathBuf {
    std::env::var_os("TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_rowferry").into()).into()
}

pub fn rowferry(arguments: &str) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments.split_whitespace()).envs(MPI_SETTINGS).env("ROWFERRY_MPIRUN", OPEN_MPI);
    command
}

/// Keeps MPI's own traffic on loopback, and lets it run as root on few cores.
pub const MPI_SETTINGS: [(&str, &str); 8] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("UCX_TLS", "self,sm"),
];

pub const OPEN_MPI: &str = "mpirun.openmpi";
pub const MPICH: &str = "mpiexec.mpich";

/// A command from words, with [`MPI_SETTINGS`].
pub fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).envs(MPI_SETTINGS).env("ROWFERRY_MPIRUN", OPEN_MPI);
    command
}

/// Appends the `rowferry` command to a launcher's.
pub fn with_rowferry<'a>(launcher: &'a mut Command, arguments: &str) -> &'a mut Command {
    launcher.arg(binary()).args(arguments.split_whitespace())
}

/// A loopback address that nothing listens on just now.
pub fn free_address() -> String {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

pub fn run(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A program from `examples/`, which `cargo test` builds beside the command.
pub fn example(name: &str) -> PathBuf {
    let path = binary().with_file_name("examples").join(name);
    assert!(path.exists(), "{} is missing; run `cargo build --examples`", path.display());
    path
}

/// A file of public data from `shared/data` beside the checkout, or a notice that it is absent.
pub fn public_data(name: &str) -> Option<PathBuf> {
    let path = workspace().join("../shared/data").join(name);
    if !path.exists() {
        skip_unavailable(&format!("{name} is not in shared/data beside the checkout"));
        return None;
    }
    Some(path)
}

/// Skips for want of something that `scripts/install-test-tools` installs. In CI, that is a failure.
pub fn skip(why: &str) {
    assert!(!std::env::var("CI").is_ok_and(|ci| ci == "true"), "CI must run this test: {why}");
    skip_unavailable(why);
}

/// Skips for want of something that cannot be installed, such as a GPU or privileges.
pub fn skip_unavailable(why: &str) {
    // `eprintln!` would be captured by the test runner.
    std::io::stderr().write_all(format!("SKIPPED {}: {why}\n", test_name()).as_bytes()).unwrap();
}

fn test_name() -> String {
    std::thread::current().name().unwrap().to_owned()
}

/// Whether this process is a rank that [`this_test_as_ranks`] started.
pub fn is_rank() -> bool {
    std::env::var_os(RANK_MARKER).is_some()
}

/// Appends the program that runs the calling test again, with [`is_rank`] true.
pub fn this_test_as_ranks(launcher: &mut Command) -> &mut Command {
    let runner_flags =
        ["--exact", "--nocapture", "--quiet", "--include-ignored", "--test-threads=2"];
    launcher.arg(std::env::current_exe().unwrap()).arg(test_name()).args(runner_flags);
    launcher.env(RANK_MARKER, "1")
}
