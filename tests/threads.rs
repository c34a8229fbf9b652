//! A worker has one budget of compute threads, and a variable that makes no sense is refused.

use crate::support::{Running, rowferry, run};

#[test]
fn a_worker_has_just_the_compute_threads_of_the_flag_or_else_the_variable() {
    for (flags, expected) in [("--threads 5", 5), ("", 3)] {
        let mut command =
            rowferry(&format!("train --demo --no-valid --epochs 1000 --servers 1 {flags}"));
        let job = Running::start(command.env("ROWFERRY_THREADS", "3"));
        job.wait_for("plan for");
        let worker = job.descendants()[0].as_raw_nonzero();
        let threads = std::fs::read_dir(format!("/proc/{worker}/task")).unwrap();
        let names = threads.map(|it| std::fs::read_to_string(it.unwrap().path().join("comm")));
        let compute = names.flatten().filter(|name| name.trim() == "rf-compute");
        assert_eq!(compute.count(), expected, "{flags}");
    }
}

#[test]
fn a_bad_variable_is_named_with_its_range() {
    let threads = ["0", "2000", "abc"].map(|value| ("ROWFERRY_THREADS", value, "1 to 1024"));
    let heartbeats = ["0", "1s", "nan"].map(|value| ("ROWFERRY_HEARTBEAT", value, "0.1 to 60"));
    for (name, value, range) in threads.into_iter().chain(heartbeats) {
        let message = format!("error: {name} is {value:?}, but must be a number from {range}");
        let stderr = run(rowferry("train --demo -n 2").env(name, value)).failed_with(&[]).stderr;
        assert_eq!(stderr.trim(), message);
    }
}
