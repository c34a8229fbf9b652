//! What users may rely on is as `snapshots/` says. `scripts/accept-surface` records a deliberate
//! change, and `docs/compatibility.md` says what is promised.

mod flags;
mod json;
mod metrics;
mod modules;
mod rust;
mod variables;

use std::process::Command;

use crate::support::{run, workspace};

fn assert_is_as_recorded(snapshot: &str, lines: impl IntoIterator<Item = String>) {
    let text: String = lines.into_iter().map(|line| line + "\n").collect();
    let path = workspace().join("tests/surface/snapshots").join(snapshot);
    expect_test::expect_file![path].assert_eq(&text);
}

fn printed_by(script: &str) -> Vec<String> {
    let mut python = Command::new(workspace().join(".venv/bin/python"));
    let finished = run(python.arg(workspace().join("tests/surface").join(script))).succeeded();
    finished.stdout.lines().map(str::to_owned).collect()
}

#[test]
fn the_python_api_is_as_recorded() {
    assert_is_as_recorded("python.txt", printed_by("python_api.py"));
}

#[test]
fn the_protocol_is_as_recorded() {
    assert_is_as_recorded("protocol.txt", printed_by("protocol.py"));
}
