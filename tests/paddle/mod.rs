//! `rowferry serve --paddle` and the client of that protocol.

mod captures;
mod client;
mod guards;
mod real;

use std::path::{Path, PathBuf};
use std::time::Duration;

use rowferry::Variable;
use rowferry::paddle::Client;
use rowferry_paddle::{Connection, variable_of};
use rowferry_pserver::Threads;
use rowferry_serialization::sendrecv::VariableMessage;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Running, rowferry, workspace};

const TIMEOUT: Duration = Duration::from_secs(30);

fn golden(name: &str) -> PathBuf {
    workspace().join("tests/golden/paddle").join(name)
}

fn golden_json(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(golden(name)).unwrap()).unwrap()
}

fn config_of(case: &Value, server: usize) -> Value {
    json!({"mode": case["mode"], "trainers": case["trainers"], "optimizer": case["optimizer"], "variables": case["servers"][server]})
}

/// A table of 4 × 2 ones and two more ones, which follow their gradients at a rate of 1.
fn small(mode: &str, trainers: usize) -> Value {
    json!({"mode": mode, "trainers": trainers, "optimizer": {"type": "sgd", "lr": 1}, "variables": [
        {"name": "emb", "shape": [4, 2], "init": 1, "gradient": "rows"},
        {"name": "w", "shape": [2], "init": 1},
    ]})
}

/// Our server, which works in a folder of its own.
struct Server {
    process: Running,
    address: String,
    folder: TempDir,
}

impl Server {
    fn start(config: &Value) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        // As Notepad saves it.
        std::fs::write(&file, format!("\u{feff}{config:#}").replace('\n', "\r\n")).unwrap();
        Self::from_file(file.path())
    }

    fn from_file(config: &Path) -> Self {
        Self::with(config, "")
    }

    fn with(config: &Path, flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let process = Running::start(
            rowferry(&format!("serve --listen 127.0.0.1:0 {flags} --paddle"))
                .arg(config)
                .current_dir(&folder),
        );
        let address = process.wait_for("listening on").rsplit(' ').next().unwrap().to_owned();
        Self { process, address, folder }
    }

    fn client(&self, trainer: u32) -> Client {
        Client::builder([&self.address]).trainer(trainer).timeout(TIMEOUT).connect().unwrap()
    }

    fn raw(&self) -> Raw {
        let threads = Threads::start(1).unwrap();
        Raw(
            threads.handle().block_on(Connection::open(&self.address, 0, TIMEOUT)).unwrap(),
            threads,
        )
    }
}

/// A connection for any message at all.
struct Raw(Connection, Threads);

impl Raw {
    fn call(&self, method: &str, message: VariableMessage) -> Result<VariableMessage, String> {
        self.1
            .handle()
            .block_on(self.0.call(method, message))
            .map(Option::unwrap)
            .map_err(|why| why.to_string())
    }

    fn peek(&self, name: &str) -> Vec<f32> {
        let reply =
            self.call("GetVariableNoBarrier", named(&format!("{name}@WITHOUT_BARRIER@RECV")));
        floats(variable_of(reply.unwrap()).unwrap())
    }
}

fn named(name: &str) -> VariableMessage {
    VariableMessage { varname: name.to_owned(), ..VariableMessage::default() }
}

fn floats(variable: Variable) -> Vec<f32> {
    variable.values().as_slice().unwrap().to_vec()
}

/// Numbers at any depth agree to 1e-5.
#[track_caller]
fn assert_close(found: &Value, expected: &Value) {
    fn is_close(pair: (&Value, &Value)) -> bool {
        match pair {
            (Value::Array(a), Value::Array(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(is_close)
            }
            (Value::Object(a), Value::Object(b)) => {
                a.keys().eq(b.keys()) && a.values().zip(b.values()).all(is_close)
            }
            (a, b) => (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() <= 1e-5,
        }
    }
    assert!(is_close((found, expected)), "{found}\nis not\n{expected}");
}
