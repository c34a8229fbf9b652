//! What goes wrong when the last of three ranks strays, and what every rank must then be told.

use std::time::Duration;

use rowferry::ReduceOp::{Max, Sum};
use rowferry::{Job, Result, f16};

use super::Route;
use crate::support::{Running, is_rank, this_test_as_ranks};

struct Fault {
    /// Gets whether this is the rank that strays.
    act: fn(&Job, bool) -> Result<()>,
    phrases: &'static [&'static str],
}

const FAULTS: [Fault; 10] = [
    Fault {
        act: |job, strays| {
            job.allreduce(&mut vec![1f32; if strays { 409_598 } else { 409_600 }], Sum)
        },
        phrases: &["rank 0 called", "409600 × f32", "rank 2 called", "409598 × f32"],
    },
    Fault {
        act: |job, strays| match strays {
            true => job.allreduce(&mut [f16::ONE; 8], Sum),
            false => job.allreduce(&mut [1f32; 4], Sum),
        },
        phrases: &["4 × f32", "8 × f16"],
    },
    Fault {
        act: |job, strays| {
            if strays {
                job.allreduce(&mut [1i32; 4], Sum)
            } else {
                job.allreduce(&mut [1f32; 4], Sum)
            }
        },
        phrases: &["4 × f32", "4 × i32"],
    },
    Fault {
        act: |job, strays| job.allreduce(&mut [1f32], if strays { Max } else { Sum }),
        phrases: &["(sum)", "(max)"],
    },
    Fault {
        act: |job, strays| {
            let (name, value) = if strays { ("B", 10f32) } else { ("A", 1.0) };
            job.named(name).start_allreduce(vec![value], Sum).wait().map(drop)
        },
        phrases: &["`A`", "`B`"],
    },
    Fault {
        act: |job, strays| if strays { job.barrier() } else { job.allgather(&[1]).map(drop) },
        phrases: &["allgather", "barrier"],
    },
    Fault {
        act: |job, strays| job.broadcast(&mut [1], strays.into()),
        phrases: &["from rank 0", "from rank 1"],
    },
    Fault { act: |job, _| job.all_to_all(&[1; 4]).map(drop), phrases: &["into 3 equal parts"] },
    Fault {
        act: |job, strays| if strays { panic!("out of cheese") } else { job.barrier() },
        phrases: &["rank 2", "panicked"],
    },
    Fault {
        act: |job, strays| {
            std::thread::sleep(if strays { 2 * TIMEOUT } else { Duration::ZERO });
            job.named("late").barrier()
        },
        phrases: &["barrier `late`", "no word from rank 2 after"],
    },
];

const TIMEOUT: Duration = Duration::from_secs(4);
const WHICH: &str = "TEST_FAULT";

pub fn check_all(route: impl FnOnce() -> Option<Route>) {
    if is_rank() {
        return suffer(std::env::var(WHICH).unwrap().parse().unwrap());
    }
    let Some(route) = route() else { return };
    for (number, fault) in FAULTS.iter().enumerate() {
        let verdicts = tempfile::tempdir().unwrap();
        let mut command = (route.launch)(3);
        this_test_as_ranks(&mut command)
            .env(WHICH, number.to_string())
            .env(VERDICTS, verdicts.path());
        let finished =
            Running::start(&mut command).finish_within(Duration::from_secs(60)).failed_with(&[]);
        for rank in 0..ranks_told(number) {
            let told = std::fs::read_to_string(verdicts.path().join(rank.to_string()));
            let told = told.unwrap_or_else(|_| {
                panic!("fault {number}: rank {rank} got no error: {finished:#?}")
            });
            assert!(
                fault.phrases.iter().all(|phrase| told.contains(phrase)),
                "rank {rank}: {told}"
            );
        }
    }
}

/// In the last two faults, the rank that strays gets no error.
fn ranks_told(fault: usize) -> usize {
    if fault < FAULTS.len() - 2 { 3 } else { 2 }
}

/// Each rank writes its error to a file here, since launchers may drop a failing job's output.
const VERDICTS: &str = "TEST_VERDICTS";

fn suffer(number: usize) {
    // A launcher kills all ranks when one exits, so each waits until the others have been told.
    struct Linger(usize);
    impl Drop for Linger {
        fn drop(&mut self) {
            std::thread::sleep(Duration::from_millis(200));
            let told = || std::fs::read_dir(std::env::var(VERDICTS).unwrap()).unwrap().count();
            for _ in (0..200).take_while(|_| told() < self.0) {
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    }
    let _linger = Linger(ranks_told(number));
    let timeout = if number == FAULTS.len() - 1 { TIMEOUT } else { 10 * TIMEOUT };
    let job = Job::builder().timeout(timeout).init().unwrap();
    // The route is at work before the fault, of which a slow rank may hear while it is still in here.
    // Starting NCCL can take longer than the short timeout.
    let warmed = if timeout == TIMEOUT { job.barrier() } else { job.allreduce(&mut [1], Sum) };
    let error = warmed.and_then(|()| (FAULTS[number].act)(&job, job.rank() == 2)).unwrap_err();
    let verdict =
        std::path::Path::new(&std::env::var(VERDICTS).unwrap()).join(job.rank().to_string());
    std::fs::write(verdict, error.to_string()).unwrap();
    panic!("{error}");
}
