//! Runs a job to its end, starting it again after a failure as often as allowed.

use std::time::{Duration, Instant};

use super::attempt::{Attempt, EXIT_GRACE, Failure, interrupted, lost_output};
use super::launch::{Launch, Output, Start};
use super::processes::POLL_INTERVAL;
use super::relay::{Relays, log};
use super::signals::Signals;
use super::torch_variables;
use crate::collective::Collective;
use crate::error::{Error, Result};
use crate::plan::count;

enum Ending {
    Finished,
    /// The ranks stopped early because this signal asked them to.
    Stopped(i32),
    Failed(Failure),
}

/// Returns the launcher's exit status.
pub fn run(launch: &Launch) -> Result<u8> {
    let has_mpirun = launch.settings.collective == Some(Collective::Mpi);
    let mut signals = Signals::watch(has_mpirun).map_err(Error::cannot("watch for signals"))?;
    let run = getrandom::u64().map_err(Error::cannot("name the run"))?;
    let mut start = Start { run, restarts: 0, torch_port: None };
    let mut launch = launch.clone();
    loop {
        if launch.output == Output::Prefixed {
            start.torch_port = Some(torch_variables::free_port(run, start.restarts)?);
        }
        match attempt(&launch, start, &mut signals)? {
            Ending::Finished => return Ok(0),
            Ending::Stopped(signal) => {
                // `train` says this itself, since it knows the step and the flag.
                if launch.output == Output::Prefixed {
                    let command = &launch.resume_command;
                    log(format_args!("stopped on request; to resume, run:\n  {command}"));
                }
                return Ok(128 + signal as u8);
            }
            Ending::Failed(failure)
                if failure.may_restart && start.restarts < launch.max_restarts =>
            {
                start.restarts += 1;
                let mut fewer = String::new();
                if failure.has_lost_a_worker
                    && launch.min_workers.is_some_and(|it| it < launch.size.workers)
                {
                    launch.size.workers -= 1;
                    fewer = format!(" with {}", count(launch.size.workers, "worker"));
                }
                log(format_args!(
                    "restart {} of {}{fewer}, from the newest good checkpoint, because {}",
                    start.restarts, launch.max_restarts, failure.message
                ));
                if let Some(signal) = back_off(start.restarts, &mut signals) {
                    return Ok(128 + signal as u8);
                }
            }
            Ending::Failed(failure) => {
                log(format_args!("error: {}", failure.message));
                return Ok(failure.status);
            }
        }
    }
}

/// Starts a job's processes, and returns once all have ended.
fn attempt(launch: &Launch, start: Start, signals: &mut Signals) -> Result<Ending> {
    let mut attempt = Attempt::start(launch, start)?;
    let mut failure = attempt.watch(signals);
    attempt.end_servers();
    let Attempt { processes, relays, stopped_by, coordinator, .. } = attempt;
    drop(processes);

    // All output comes before the final message. Only a job that succeeded waits for a slow reader.
    let ended = Instant::now();
    while !relays.are_done() && (failure.is_none() || ended.elapsed() < EXIT_GRACE) {
        failure = failure.or_else(|| outside_failure(signals, &relays));
        std::thread::sleep(POLL_INTERVAL);
    }
    let failure = failure.or_else(|| outside_failure(signals, &relays));
    // Once the ranks have saved and left, it no longer matters how the processes end.
    let status = coordinator.status();
    let has_saved = status.stopped_by.is_some() && status.is_released;
    Ok(match (failure, status.stopped_by.or(stopped_by)) {
        (Some(failure), _) if !has_saved => Ending::Failed(failure),
        (_, Some(signal)) => Ending::Stopped(signal),
        (_, None) => Ending::Finished,
    })
}

/// A reason to end the job that comes from outside it.
fn outside_failure(signals: &mut Signals, relays: &Relays) -> Option<Failure> {
    signals.take().map(|signal| interrupted(signal.number)).or_else(|| lost_output(relays))
}

/// Waits 0, 1, 2, 4… and at most 32 s, so that a server has time to come back. A signal cuts it short.
fn back_off(restarts: u32, signals: &mut Signals) -> Option<i32> {
    let start = Instant::now();
    let pause = Duration::from_secs((1 << restarts.min(7)) / 4);
    loop {
        let signal = signals.take().map(|signal| signal.number);
        if signal.is_some() || start.elapsed() >= pause {
            return signal;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
