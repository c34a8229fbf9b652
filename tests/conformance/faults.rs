//! What goes wrong when the last of three ranks is at fault, and the error that every rank must get.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rowferry::ReduceOp::{Max, Sum};
use rowferry::{Job, Result, f16};
use tempfile::TempDir;

use super::Route;
use crate::support::{Running, is_rank, this_test_as_ranks};

struct Fault {
    /// Its second argument says whether this is the faulty rank.
    act: fn(&Job, bool) -> Result<()>,
    phrases: &'static [&'static str],
}

const FAULTS: [Fault; 10] = [
    Fault {
        act: |job, is_faulty| {
            job.allreduce(&mut vec![1f32; if is_faulty { 409_598 } else { 409_600 }], Sum)
        },
        phrases: &["rank 0 called", "409600 × f32", "rank 2 called", "409598 × f32"],
    },
    Fault {
        act: |job, is_faulty| match is_faulty {
            true => job.allreduce(&mut [f16::ONE; 8], Sum),
            false => job.allreduce(&mut [1f32; 4], Sum),
        },
        phrases: &["4 × f32", "8 × f16"],
    },
    Fault {
        act: |job, is_faulty| {
            if is_faulty {
                job.allreduce(&mut [1i32; 4], Sum)
            } else {
                job.allreduce(&mut [1f32; 4], Sum)
            }
        },
        phrases: &["4 × f32", "4 × i32"],
    },
    Fault {
        act: |job, is_faulty| job.allreduce(&mut [1f32], if is_faulty { Max } else { Sum }),
        phrases: &["(sum)", "(max)"],
    },
    Fault {
        act: |job, is_faulty| {
            let name = if is_faulty { "B" } else { "A" };
            job.named(name).start_allreduce(vec![1f32], Sum).wait().map(drop)
        },
        phrases: &["`A`", "`B`"],
    },
    Fault {
        act: |job, is_faulty| if is_faulty { job.barrier() } else { job.allgather(&[1]).map(drop) },
        phrases: &["allgather", "barrier"],
    },
    Fault {
        act: |job, is_faulty| job.broadcast(&mut [1], is_faulty.into()),
        phrases: &["from rank 0", "from rank 1"],
    },
    Fault { act: |job, _| job.all_to_all(&[1; 4]).map(drop), phrases: &["into 3 equal parts"] },
    Fault {
        act: |job, is_faulty| if is_faulty { panic!("out of cheese") } else { job.barrier() },
        phrases: &["rank 2", "panicked"],
    },
    Fault {
        act: |job, is_faulty| {
            if is_faulty {
                wait_for_errors(2);
            }
            job.named("late").barrier()
        },
        phrases: &["barrier `late`", "no word from rank 2 after"],
    },
];

const TIMEOUT: Duration = Duration::from_secs(4);
const WHICH: &str = "TEST_FAULT";
/// Each rank writes its error to a file here, since launchers may drop a failing job's output.
const ERROR_FOLDER: &str = "TEST_ERRORS";
/// The fault that waits out [`TIMEOUT`].
const LATE: usize = FAULTS.len() - 1;

pub fn check_all(route: impl FnOnce() -> Option<Route>) {
    if is_rank() {
        return run_rank(std::env::var(WHICH).unwrap().parse().unwrap());
    }
    let Some(route) = route() else { return };
    let start = |number: usize| {
        let errors = TempDir::new().unwrap();
        let mut command = (route.launch)(3);
        this_test_as_ranks(&mut command).env(WHICH, number.to_string());
        (Running::start(command.env(ERROR_FOLDER, errors.path())), errors)
    };
    // The other faults take their turns during its wait.
    let (late, late_errors) = start(LATE);
    for number in 0..LATE {
        let (job, errors) = start(number);
        assert_fails(number, job, errors.path());
    }
    assert_fails(LATE, late, late_errors.path());
}

fn assert_fails(number: usize, job: Running, errors: &Path) {
    let finished = job.finish_within(Duration::from_secs(60)).failed_with(&[]);
    for rank in 0..ranks_with_an_error(number) {
        let Ok(error) = fs::read_to_string(errors.join(rank.to_string())) else {
            panic!("fault {number}: rank {rank} got no error: {finished:#?}")
        };
        for phrase in FAULTS[number].phrases {
            assert!(error.contains(phrase), "fault {number}, rank {rank}: {error}");
        }
    }
}

/// In the last two faults, the faulty rank gets no error.
fn ranks_with_an_error(fault: usize) -> usize {
    if fault < FAULTS.len() - 2 { 3 } else { 2 }
}

fn error_folder() -> PathBuf {
    std::env::var(ERROR_FOLDER).unwrap().into()
}

/// Returns once the first `ranks` ranks have written their errors, or well after they should have.
fn wait_for_errors(ranks: usize) {
    let has_written = |rank: usize| {
        fs::metadata(error_folder().join(rank.to_string())).is_ok_and(|file| file.len() > 0)
    };
    let start = Instant::now();
    while !(0..ranks).all(has_written) && start.elapsed() < 3 * TIMEOUT {
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn run_rank(number: usize) {
    // A launcher kills all ranks when one exits, so each waits until the others have their errors.
    struct WaitOnExit(usize);
    impl Drop for WaitOnExit {
        fn drop(&mut self) {
            wait_for_errors(self.0);
        }
    }
    let _wait = WaitOnExit(ranks_with_an_error(number));
    let timeout = if number == LATE { TIMEOUT } else { 10 * TIMEOUT };
    let job = Job::builder().timeout(timeout).init().unwrap();
    // The route is at work before the fault, of which a slow rank may hear while it is still in here.
    // Starting NCCL can take longer than the short timeout.
    let warmed = if number == LATE { job.barrier() } else { job.allreduce(&mut [1], Sum) };
    let error = warmed.and_then(|()| (FAULTS[number].act)(&job, job.rank() == 2)).unwrap_err();
    fs::write(error_folder().join(job.rank().to_string()), error.to_string()).unwrap();
    panic!("{error}");
}
