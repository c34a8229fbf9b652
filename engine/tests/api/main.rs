//! The public API, with ranks as threads that talk over real sockets and shared memory.

mod checkpoints;
mod dense_rules;
mod failures;
mod holding;
mod lockstep;
mod memory;
mod steps;
mod tables;

use std::time::Duration;

use rowferry::{Job, JobBuilder, Result};

/// Runs `rank_main` on every rank and finishes the job. Returns each rank's outcome.
fn run_with<T: Send>(
    builder: JobBuilder,
    ranks: usize,
    rank_main: impl Fn(&Job) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let run = |builder: JobBuilder| {
        let job = builder.init()?;
        let value = rank_main(&job)?;
        job.finish().map(|()| value)
    };
    std::thread::scope(|scope| {
        let builders = builder.into_ranks(ranks).unwrap().into_iter();
        let threads: Vec<_> = builders.map(|builder| scope.spawn(|| run(builder))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn run<T: Send>(ranks: usize, rank_main: impl Fn(&Job) -> Result<T> + Sync) -> Vec<Result<T>> {
    run_with(Job::builder().timeout(Duration::from_secs(60)), ranks, rank_main)
}

fn succeed<T: Send>(ranks: usize, rank_main: impl Fn(&Job) -> Result<T> + Sync) -> Vec<T> {
    run(ranks, rank_main).into_iter().map(Result::unwrap).collect()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    let is_close = |(found, expected): (&f32, &f32)| (found - expected).abs() < 1e-5;
    let all_close = found.len() == expected.len() && found.iter().zip(expected).all(is_close);
    assert!(all_close, "found {found:?}, expected {expected:?}");
}

#[track_caller]
fn assert_all_fail_with<T: std::fmt::Debug>(outcomes: Vec<Result<T>>, phrases: &[&str]) {
    for outcome in outcomes {
        let message = outcome.unwrap_err().to_string();
        assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
    }
}
