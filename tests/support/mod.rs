//! Running the command, and test code as the ranks of a job.

mod process;

use std::path::{Path, PathBuf};
use std::process::Command;

pub use process::{Finished, Running, assert_all_end};

const RANK_MARKER: &str = "TEST_IS_RANK";

pub fn rowferry(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rowferry"));
    command.args(arguments.split_whitespace());
    command
}

pub fn run(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A program from `examples/`, which `cargo test` builds beside the command.
pub fn example(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_rowferry")).with_file_name("examples").join(name);
    assert!(path.exists(), "{} is missing; run `cargo build --examples`", path.display());
    path
}

/// A file of public data from `shared/data` beside the checkout, or a notice that it is absent.
pub fn public_data(name: &str) -> Option<PathBuf> {
    let path = workspace().join("../shared/data").join(name);
    if !path.exists() {
        skip(&format!("{name} is not in shared/data beside the checkout"));
    }
    path.exists().then_some(path)
}

/// Says so past the test runner's capture of output.
pub fn skip(why: &str) {
    use std::io::Write;
    writeln!(std::io::stderr(), "SKIPPED {}: {why}", test_name()).unwrap();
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
