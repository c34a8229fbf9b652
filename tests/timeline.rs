//! `--timeline` shows what every process did, in one file that trace viewers accept.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rustix::process::{Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{
    OBJECT_STORE, Running, example, free_address, rowferry, run, with_quirks, workspace,
};
use crate::train::Log;

const STEPS: usize = 24;

struct Trace(Vec<Value>);

impl Trace {
    /// Also checks what viewers need: that every lane has a name, and no two of its spans overlap.
    fn read(path: &Path) -> Self {
        let trace = Self(serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap());
        let lane = |record: &Value| (record["pid"].as_u64(), record["tid"].as_u64());
        let named: BTreeSet<_> = trace.labels("thread_name").map(lane).collect();
        let mut free_at = BTreeMap::new();
        for span in trace.0.iter().filter(|record| record["ph"] == "X") {
            let (start, end) = times(span);
            assert!(named.contains(&lane(span)), "{span}");
            assert!(free_at.insert(lane(span), end).unwrap_or(0) <= start, "{span}");
        }
        trace
    }

    fn labels(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |record| record["ph"] == "M" && record["name"] == kind)
    }

    /// When the spans whose names start with `name` began and ended.
    fn spans(&self, process: &str, track: &str, name: &str) -> Vec<(u64, u64)> {
        let starts = |text: &Value, start: &str| text.as_str().unwrap().starts_with(start);
        let mut labels = self.labels("process_name");
        let pid = &labels.find(|label| starts(&label["args"]["name"], process)).unwrap()["pid"];
        let spans = self.0.iter().filter(|span| span["pid"] == *pid && span["cat"] == track);
        spans.filter(|span| starts(&span["name"], name)).map(times).collect()
    }

    /// The keys of each kind of record.
    fn forms(&self) -> BTreeSet<Vec<&String>> {
        self.0.iter().map(|record| record.as_object().unwrap().keys().collect()).collect()
    }
}

fn times(span: &Value) -> (u64, u64) {
    let start = span["ts"].as_u64().unwrap();
    (start, start + span["dur"].as_u64().unwrap())
}

#[test]
fn every_step_of_every_rank_and_server_is_there_on_one_clock() {
    let log = Log::of_24_steps();
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("trace.json");
    let golden = workspace().join("tests/golden/timeline-v1.json");
    std::fs::copy(&golden, &path).unwrap();
    let train = || rowferry(&format!("{} -n 2 --servers 1 --hidden 8", log.arguments()));
    let [traced, plain] = [train().arg("--timeline").arg(&path), &mut train()]
        .map(|command| run(command).succeeded().json()[0]["digest"].clone());
    assert_eq!(traced, plain);

    let trace = Trace::read(&path);
    let golden = Trace::read(&golden);
    assert_eq!(trace.forms(), golden.forms());
    assert_eq!(trace.0[0]["args"]["version"], golden.0[0]["args"]["version"]);
    let updates = trace.spans("server 0", "shard", "update embeddings");
    assert_eq!(updates.len(), STEPS);
    assert_eq!(trace.spans("server 0", "answers", "Send").len(), 2 * STEPS);
    for rank in ["rank 0", "rank 1"] {
        assert_eq!(trace.spans(rank, "phases", "Forward").len(), STEPS);
        assert_eq!(trace.spans(rank, "collectives", "gradient allreduce: mlp.").len(), 2 * STEPS);
        assert!(trace.spans(rank, "waits", "a prefetch").len() >= STEPS);
        let sends = trace.spans(rank, "calls", "Send to shard 0");
        assert_eq!(sends.len(), STEPS);
        for (send, update) in sends.iter().zip(&updates) {
            // Each process rounds its own clock.
            assert!(send.0 <= update.0 + 2 && update.1 <= send.1 + 2, "{send:?}, {update:?}");
        }
    }
}

#[test]
fn the_variable_traces_any_program_and_a_running_server_can_join_in() {
    let folder = TempDir::new().unwrap();
    let address = free_address();
    let path = folder.path().join("trace.json");
    let server =
        Running::start(rowferry(&format!("serve --listen {address} --timeline")).arg(&path));
    server.wait_for("listening on");
    let mut job = rowferry(&format!("run -n 2 --connect {address} --"));
    run(job.arg(example("hybrid")).env("ROWFERRY_TIMELINE", &path)).succeeded();
    kill_process(server.pid(), Signal::TERM).unwrap();
    server.finish().succeeded();

    let trace = Trace::read(&path);
    let steps = trace.spans("server at", "shard", "update").len();
    assert!(steps > 0);
    for rank in ["rank 0", "rank 1"] {
        assert_eq!(trace.spans(rank, "calls", "Send").len(), steps);
        let [compute, waits] = ["compute", "waits"].map(|track| trace.spans(rank, track, ""));
        assert_eq!(compute.len() + 1, waits.len());
    }
}

#[test]
fn a_file_that_is_no_timeline_is_refused_and_kept() {
    let log = Log::new();
    let before = std::fs::read(log.path()).unwrap();
    let refusal = ["cannot write a timeline to", "log.csv: it holds something else"];
    for job in ["-n 1", "-n 2"] {
        let train = || rowferry(&format!("{} {job}", log.arguments()));
        run(train().arg("--timeline").arg(log.path())).failed_with(&refusal);
        run(train().env("ROWFERRY_TIMELINE", log.path())).failed_with(&refusal);
    }
    run(rowferry("serve --listen 127.0.0.1:0 --timeline").arg(log.path())).failed_with(&refusal);
    assert_eq!(std::fs::read(log.path()).unwrap(), before);
}

#[test]
fn the_flag_beats_the_variable_and_only_training_replaces_the_file() {
    let log = Log::of_24_steps();
    for workers in [1, 2] {
        let folder = TempDir::new().unwrap();
        let succeed = |arguments: &str, variable: &str| {
            let mut command = rowferry(arguments);
            command.env("ROWFERRY_TIMELINE", variable).current_dir(&folder);
            run(&mut command).succeeded()
        };
        let flags = format!("-n {workers} --hidden 8 --out model --timeline model/trace.json");
        succeed(&format!("{} {flags}", log.arguments()), "other.json");
        assert!(!folder.path().join("other.json").exists());
        succeed(&format!("predict model {}", log.path().display()), "model/trace.json");
        succeed("doctor", "model/trace.json");
        let trace = Trace::read(&folder.path().join("model/trace.json"));
        assert_eq!(trace.spans("rank 0", "phases", "Forward").len(), STEPS);
    }
}

#[test]
fn all_processes_share_the_file_with_no_locks_and_no_renames_or_syncs_of_folders() {
    let log = Log::of_24_steps();
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("trace.json");
    let mut train = rowferry(&format!("{} -n 3 --servers 1 --hidden 8", log.arguments()));
    with_quirks(&mut train, &OBJECT_STORE).arg("--timeline").arg(&path);
    let said = run(&mut train).succeeded().stderr;
    assert!(!said.contains("warning: the timeline"), "{said}");
    let trace = Trace::read(&path);
    for rank in ["rank 0", "rank 1", "rank 2"] {
        assert_eq!(trace.spans(rank, "phases", "Forward").len(), STEPS);
    }
    assert_eq!(trace.spans("server 0", "shard", "update embeddings").len(), STEPS);
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_relative_path_is_the_launchers() {
    let folder = TempDir::new().unwrap();
    std::fs::create_dir(folder.path().join("inner")).unwrap();
    let mut job = rowferry("run -n 2 --timeline trace.json -- env --chdir inner");
    run(job.arg(example("mpirun")).current_dir(&folder)).succeeded();
    assert!(
        !Trace::read(&folder.path().join("trace.json")).spans("rank 1", "waits", "").is_empty()
    );
}
