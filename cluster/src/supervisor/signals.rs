//! The signals by which a user or a scheduler ends a job, or suspends it.

use std::io;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGTSTP};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::low_level::emulate_default_handler;

use super::processes;

#[derive(Clone, Copy)]
pub(super) struct Received {
    pub number: i32,
    /// A terminal signals the launcher's whole process group.
    pub is_from_terminal: bool,
}

pub(super) struct Signals(SignalsInfo<WithRawSiginfo>);

impl Signals {
    /// With `has_mpirun`, the ranks are out of the terminal's reach, so Ctrl-Z is passed on too.
    pub(super) fn watch(has_mpirun: bool) -> io::Result<Self> {
        let mut watched = ending_signals();
        if has_mpirun {
            watched.push(SIGTSTP);
        }
        SignalsInfo::new(watched).map(Self)
    }

    /// A signal to end the job, if one has come since the last call.
    pub(super) fn take(&mut self) -> Option<Received> {
        let info = self.0.pending().next()?;
        if info.si_signo == SIGTSTP {
            processes::suspend_while(|| drop(emulate_default_handler(SIGTSTP)));
            return None;
        }
        Some(Received { number: info.si_signo, is_from_terminal: info.si_code == libc::SI_KERNEL })
    }
}

/// Under `nohup`, SIGHUP stays ignored, here and in the processes started.
pub fn ending_signals() -> Vec<i32> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    let ignores_hang_up = ignored.unwrap_or(0) >> (SIGHUP - 1) & 1 == 1;
    if ignores_hang_up { vec![SIGINT, SIGTERM] } else { vec![SIGINT, SIGTERM, SIGHUP] }
}
