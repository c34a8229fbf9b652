//! The processes that a launcher has started, and all that they start in turn.
//!
//! Except for `mpirun`, they stay in the launcher's process group, so that the terminal treats them as one program.
//! The launcher adopts their orphans, which is how it finds and ends those too.

#![allow(unsafe_code)]

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::process::{
    Pid, Signal, WaitOptions, getpid, getppid, kill_process, set_child_subreaper,
    set_parent_process_death_signal, setsid, wait,
};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long a process may take to obey a signal.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Processes {
    /// The processes started here, in order, and how each has ended.
    started: Vec<(Pid, Option<ExitStatus>)>,
    /// Their numbers, in the order in which they ended.
    ended: Vec<usize>,
    /// Children that this process had before, as after a shell's `exec`. They are left alone.
    inherited: Vec<Pid>,
}

impl Processes {
    pub(super) fn new() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { started: Vec::new(), ended: Vec::new(), inherited: children() })
    }

    /// Starts a process that dies with this one, even if this one is killed.
    pub(super) fn spawn(&mut self, command: &mut Command) -> io::Result<Child> {
        let launcher = getpid();
        let die_with_launcher = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(launcher) { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        let child = unsafe { command.pre_exec(die_with_launcher) }.spawn()?;
        self.started.push((Pid::from_child(&child), None));
        Ok(child)
    }

    /// Notes the processes that have ended since the last call.
    pub(super) fn reap(&mut self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if let Some(child) = self.started.iter().position(|known| *known == (pid, None)) {
                self.started[child].1 = Some(ExitStatus::from_raw(status.as_raw()));
                self.ended.push(child);
            }
        }
    }

    /// The processes that have ended and how, in the order in which they ended.
    pub(super) fn ended(&self) -> impl Iterator<Item = (usize, ExitStatus)> {
        self.ended.iter().filter_map(|&child| Some((child, self.status(child)?)))
    }

    pub(super) fn status(&self, child: usize) -> Option<ExitStatus> {
        self.started.get(child)?.1
    }

    /// Whether the first `count` processes have all ended.
    pub(super) fn have_ended(&self, count: usize) -> bool {
        self.started.iter().take(count).all(|(_, status)| status.is_some())
    }

    /// Gives all processes up to `timeout` to end by themselves.
    pub(super) fn wait_for_all(&mut self, timeout: Duration) {
        let start = Instant::now();
        self.reap();
        while !self.have_ended(usize::MAX) && start.elapsed() < timeout {
            std::thread::sleep(POLL_INTERVAL);
            self.reap();
        }
    }

    /// Whether a process lives on whose parent has ended.
    pub(super) fn has_orphans(&self) -> bool {
        let is_started = |child: &Pid| self.started.contains(&(*child, None));
        children().iter().any(|child| !is_started(child) && !self.inherited.contains(child))
    }

    /// Signals a child that still runs, and all that it has started.
    pub(super) fn signal_with_descendants(&self, child: usize, signal: i32) {
        if let ((pid, None), Some(signal)) = (self.started[child], Signal::from_named_raw(signal)) {
            send(&[vec![pid], descendants(pid)].concat(), signal);
        }
    }

    fn signal_all(&self, signal: Signal) -> usize {
        let ours = children().into_iter().filter(|child| !self.inherited.contains(child));
        ours.filter(|&child| kill_process(child, signal).is_ok()).count()
    }
}

/// Ends every process that is left: with SIGTERM, and then with SIGKILL.
impl Drop for Processes {
    fn drop(&mut self) {
        self.signal_all(Signal::TERM);
        self.wait_for_all(GRACE);
        let start = Instant::now();
        while self.signal_all(Signal::KILL) > 0 && start.elapsed() < GRACE {
            std::thread::sleep(POLL_INTERVAL);
            self.reap();
        }
    }
}

/// Stops all processes below this one for as long as `wait` runs.
pub(super) fn suspend_while(wait: impl FnOnce()) {
    let all = descendants(getpid());
    send(&all, Signal::STOP);
    wait();
    send(&all, Signal::CONT);
}

fn send(processes: &[Pid], signal: Signal) {
    for &process in processes {
        // It may have ended meanwhile.
        let _ = kill_process(process, signal);
    }
}

/// Takes the program out of the launcher's process group. In a mere group of its own, it could not
/// read from the terminal.
pub(super) fn start_in_own_session(command: &mut Command) {
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
}

/// Has the program start with SIGINT and SIGTERM blocked, whatever handlers it sets.
pub(super) fn block_stop_signals(command: &mut Command) {
    // SAFETY: the closure makes only calls that are safe after a fork, on a set of its own.
    unsafe {
        command.pre_exec(|| {
            let mut signals = std::mem::zeroed();
            libc::sigemptyset(&mut signals);
            libc::sigaddset(&mut signals, libc::SIGINT);
            libc::sigaddset(&mut signals, libc::SIGTERM);
            libc::sigprocmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
            Ok(())
        });
    }
}

/// This process's children, adopted ones included.
fn children() -> Vec<Pid> {
    let own = getpid();
    processes().into_iter().filter(|&(_, parent)| parent == own).map(|(pid, _)| pid).collect()
}

fn descendants(ancestor: Pid) -> Vec<Pid> {
    let all = processes();
    let mut found = vec![ancestor];
    let mut visited = 0;
    while let Some(&next) = found.get(visited) {
        found.extend(all.iter().filter(|&&(_, parent)| parent == next).map(|&(pid, _)| pid));
        visited += 1;
    }
    found.split_off(1)
}

/// Every process that has a parent, with that parent.
fn processes() -> Vec<(Pid, Pid)> {
    let read = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The line is `pid (name) state parent …`, and the name may hold anything.
        let parent =
            String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        Some((pid, Pid::from_raw(parent)?))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect()
}
