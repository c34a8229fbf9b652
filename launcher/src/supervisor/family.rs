//! The processes that a launcher has started, and all that they start in turn.
//!
//! They stay in the launcher's process group, so that the terminal treats them as one program.
//! The launcher adopts their orphans, which is how it finds and ends those too.

#![allow(unsafe_code)]

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::process::{
    Pid, Signal, WaitOptions, getpid, getppid, kill_process, set_child_subreaper,
    set_parent_process_death_signal, wait,
};

pub(super) const TICK: Duration = Duration::from_millis(5);
/// How long a process may take to obey a signal.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Family {
    /// The processes started here, in order, and how each has ended.
    members: Vec<(Pid, Option<ExitStatus>)>,
    /// Children that this process had before, as after a shell's `exec`. They are left alone.
    strangers: Vec<Pid>,
}

impl Family {
    pub(super) fn new() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { members: Vec::new(), strangers: children() })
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
        self.members.push((Pid::from_child(&child), None));
        Ok(child)
    }

    /// Notes the members that have ended since the last call, and returns their numbers.
    pub(super) fn reap(&mut self) -> Vec<usize> {
        let mut ended = Vec::new();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if let Some(member) = self.members.iter().position(|member| *member == (pid, None)) {
                self.members[member].1 = Some(ExitStatus::from_raw(status.as_raw()));
                ended.push(member);
            }
        }
        ended
    }

    pub(super) fn status(&self, member: usize) -> Option<ExitStatus> {
        self.members.get(member)?.1
    }

    /// Whether the first `count` members have all ended.
    pub(super) fn have_ended(&self, count: usize) -> bool {
        self.members.iter().take(count).all(|(_, status)| status.is_some())
    }

    /// Gives all members up to `patience` to end by themselves.
    pub(super) fn linger(&mut self, patience: Duration) {
        let start = Instant::now();
        self.reap();
        while !self.have_ended(usize::MAX) && start.elapsed() < patience {
            std::thread::sleep(TICK);
            self.reap();
        }
    }

    fn signal_all(&self, signal: Signal) -> usize {
        let ours = children().into_iter().filter(|child| !self.strangers.contains(child));
        ours.filter(|&child| kill_process(child, signal).is_ok()).count()
    }
}

/// Ends every process that is left: politely, then for certain.
impl Drop for Family {
    fn drop(&mut self) {
        self.signal_all(Signal::TERM);
        self.linger(GRACE);
        let start = Instant::now();
        while self.signal_all(Signal::KILL) > 0 && start.elapsed() < GRACE {
            std::thread::sleep(TICK);
            self.reap();
        }
    }
}

/// Has the program start with SIGINT and SIGTERM blocked, whatever handlers it sets.
pub(super) fn shield_from_stop_signals(command: &mut Command) {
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
    let own = std::process::id().to_string();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The line is `pid (name) state parent …`, and the name may hold anything.
        let parent =
            String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?.to_owned();
        (parent == own).then_some(pid)
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
