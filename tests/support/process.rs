//! A child process whose output is collected, and that no test can wait on for ever.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const DEADLINE: Duration = Duration::from_secs(240);

fn poll_until<T>(timeout: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let found = probe();
        if found.is_some() || start.elapsed() > timeout {
            return found;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub struct Running {
    child: Child,
    logs: TempDir,
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let logs = TempDir::new().unwrap();
        let log = |name| File::create(logs.path().join(name)).unwrap();
        let child = command.stdin(Stdio::null()).stdout(log("out")).stderr(log("err")).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")),
            logs,
        }
    }

    fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.path().join(name)).unwrap()).into_owned()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn is_alive(&self) -> bool {
        is_alive(&self.pid())
    }

    /// Waits for a whole line of stderr that holds `phrase`, and returns it.
    pub fn wait_for(&self, phrase: &str) -> String {
        let find = || {
            let log = self.log("err");
            let mut lines = log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
            lines.find(|line| line.contains(phrase)).map(str::to_owned)
        };
        poll_until(DEADLINE, find)
            .unwrap_or_else(|| panic!("no {phrase:?} in:\n{}", self.log("err")))
    }

    /// Waits until `is_there` finds what it needs in stderr, and returns that.
    pub fn wait_until(&self, is_there: impl Fn(&str) -> bool) -> String {
        poll_until(DEADLINE, || Some(self.log("err")).filter(|log| is_there(log)))
            .unwrap_or_else(|| panic!("waited in vain on:\n{}", self.log("err")))
    }

    /// Every process below this one, children first and in the order in which they started.
    pub fn descendants(&self) -> Vec<Pid> {
        let mut found = vec![self.pid()];
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let mut all: Vec<i32> =
            processes.filter_map(|e| e.file_name().to_str()?.parse().ok()).collect();
        all.sort_by_key(|pid| (pid - self.child.id() as i32) as u32);
        for pid in all.into_iter().filter_map(Pid::from_raw) {
            if stat(pid).is_some_and(|(_, parent)| found.iter().any(|p| p.as_raw_pid() == parent)) {
                found.push(pid);
            }
        }
        found.split_off(1)
    }

    pub fn finish(self) -> Finished {
        self.finish_within(DEADLINE)
    }

    pub fn finish_within(mut self, timeout: Duration) -> Finished {
        let status = poll_until(timeout, || self.child.try_wait().unwrap());
        let status = status
            .unwrap_or_else(|| panic!("still running after {timeout:?}:\n{}", self.log("err")));
        Finished { code: status.code(), stdout: self.log("out"), stderr: self.log("err") }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            for pid in self.descendants() {
                let _ = kill_process(pid, Signal::KILL);
            }
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn failed_with(self, phrases: &[&str]) -> Self {
        assert!(self.code.is_some_and(|code| code != 0), "{self:#?}");
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "no {phrase:?} in:\n{}", self.stderr);
        }
        self
    }

    /// Stdout as one JSON value a line.
    #[track_caller]
    pub fn json(self) -> Vec<serde_json::Value> {
        self.succeeded().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// A process's state letter and its parent.
fn stat(pid: Pid) -> Option<(String, i32)> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.to_owned(), fields.next()?.parse().ok()?))
}

fn is_alive(&pid: &Pid) -> bool {
    stat(pid).is_some_and(|(state, _)| state != "Z")
}

#[track_caller]
pub fn assert_all_end(processes: &[Pid], timeout: Duration) {
    let ended = poll_until(timeout, || (!processes.iter().any(is_alive)).then_some(()));
    assert!(
        ended.is_some(),
        "alive: {:?}",
        processes.iter().filter(|p| is_alive(p)).collect::<Vec<_>>()
    );
}
