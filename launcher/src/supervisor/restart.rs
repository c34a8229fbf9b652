//! Runs a job to its end, starting it again after a failure as often as allowed.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rowferry::Collective;

use super::family::TICK;
use super::signals::Signals;
use super::{Ending, Launch, Output, attempt};
use crate::{Invocation, say};

/// The exit status by which a rank says that starting it again would not help.
pub(crate) const HOPELESS: u8 = 2;

/// Which start of which run an attempt is.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub run: u64,
    pub restarts: u32,
}

/// Returns the launcher's exit status.
pub(crate) fn run(launch: &Launch, invocation: &Invocation) -> Result<u8> {
    let has_mpirun = launch.job.collective == Some(Collective::Mpi);
    let mut signals = Signals::watch(has_mpirun).context("cannot watch for signals")?;
    let mut start = Start { run: getrandom::u64().map_err(anyhow::Error::msg)?, restarts: 0 };
    loop {
        match attempt(launch, invocation, start, &mut signals)? {
            Ending::Finished => return Ok(0),
            Ending::Stopped { signal } => {
                // `train` says this itself, since it knows the step and the flag.
                if launch.output == Output::Prefixed {
                    say(format_args!(
                        "stopped on request; to resume, run:\n  {}",
                        invocation.quoted(&[])
                    ));
                }
                return Ok(128 + signal as u8);
            }
            Ending::Failed(failure)
                if failure.may_restart && start.restarts < launch.job.max_restarts =>
            {
                start.restarts += 1;
                say(format_args!(
                    "restart {} of {}, from the newest good checkpoint, because {}",
                    start.restarts, launch.job.max_restarts, failure.message
                ));
                if let Some(signal) = pause(start.restarts, &mut signals) {
                    return Ok(128 + signal as u8);
                }
            }
            Ending::Failed(failure) => {
                say(format_args!("error: {}", failure.message));
                return Ok(failure.status);
            }
        }
    }
}

/// Waits 0, 1, 2, 4… and at most 32 s, so that a server has time to come back. A signal cuts it short.
fn pause(restarts: u32, signals: &mut Signals) -> Option<i32> {
    let (start, pause) = (Instant::now(), Duration::from_secs((1 << restarts.min(7)) / 4));
    loop {
        let signal = signals.take().map(|signal| signal.number);
        if signal.is_some() || start.elapsed() >= pause {
            return signal;
        }
        std::thread::sleep(TICK);
    }
}
