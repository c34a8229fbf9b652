//! No rank waits for what cannot come, and a collective that has failed does no further harm.
//! The ranks are threads, which use the same sockets and shared memory as processes.

use std::ops::{Deref, DerefMut};
use std::sync::Barrier;
use std::thread::{scope, sleep};
use std::time::Duration;

use rowferry::ReduceOp::Sum;
use rowferry::{Collective, ErrorKind, Job, JobBuilder, Optimizer, Prefetch, Result, Table};

/// Well past the time in which a deadlock is found.
const LONG: Duration = Duration::from_secs(5);

fn on_two_ranks(
    builder: JobBuilder,
    rank_main: impl Fn(&Job) -> Result<()> + Sync,
) -> [Result<()>; 2] {
    let run = |builder: JobBuilder| {
        let job = builder.init()?;
        rank_main(&job).and_then(|()| job.finish())
    };
    let ranks: [JobBuilder; 2] = builder.into_ranks(2).unwrap().try_into().unwrap();
    scope(|scope| ranks.map(|rank| scope.spawn(|| run(rank))).map(|rank| rank.join().unwrap()))
}

fn builder() -> JobBuilder {
    Job::builder().cpu_only(true).timeout(Duration::from_secs(60))
}

fn table(job: &Job) -> Result<Table> {
    job.table("w", 1).optimizer(Optimizer::sgd(1.0)).build()
}

/// Sends a round, and returns rows that come only once all ranks have sent theirs.
fn step(job: &Job, table: &Table) -> Result<Prefetch> {
    let mut step = job.step(1.0)?;
    let rows = step.prefetch(table, &[1])?;
    step.commit(0.0).map(|()| rows)
}

#[test]
fn rows_against_a_collective_are_an_error_long_before_the_timeout() {
    type Wait = fn(&Job, &Table) -> Result<()>;
    let cases: [(Collective, Wait, Wait); 3] = [
        (Collective::Shm, |job, table| step(job, table)?.wait().map(drop), |job, _| job.barrier()),
        (
            Collective::Pserver,
            |job, table| step(job, table).and_then(|_| table.prefetch(&[2])?.wait()).map(drop),
            |job, _| job.start_allreduce(vec![1], Sum).wait().map(drop),
        ),
        // Both go on to finish.
        (
            Collective::Shm,
            |job, table| step(job, table).map(drop),
            |job, _| {
                drop(job.start_barrier());
                Ok(())
            },
        ),
    ];
    scope(|scope| {
        for (route, first, second) in cases {
            scope.spawn(move || {
                let outcomes = on_two_ranks(builder().collective(route), |job| {
                    let table = table(job)?;
                    step(job, &table)?.wait()?;
                    [first, second][job.rank()](job, &table)
                });
                for error in outcomes.map(Result::unwrap_err) {
                    let phrase = "rank 0 waits for row update 2, which rank 1 has not sent";
                    assert!(error.to_string().contains(phrase), "{error}");
                    assert_eq!(error.kind(), ErrorKind::Mismatch);
                }
            });
        }
    });
}

#[test]
fn slow_ranks_background_calls_and_second_threads_are_no_deadlock() {
    let with_a_slow_rank_and_a_background_call = |job: &Job| {
        let table = table(job)?;
        let summing = (job.rank() == 1).then(|| job.start_allreduce(vec![1], Sum));
        sleep(if job.rank() == 1 { LONG } else { Duration::ZERO });
        step(job, &table)?.wait()?;
        summing.unwrap_or_else(|| job.start_allreduce(vec![1], Sum)).wait().map(drop)
    };
    // Rank 0's first thread waits for rows, which rank 1 sends only after a barrier.
    let with_a_thread_for_collectives = |job: &Job| {
        let table = table(job)?;
        let has_begun = Barrier::new(2);
        if job.rank() == 1 {
            (0..2).try_for_each(|_| job.barrier())?;
            return step(job, &table)?.wait().map(drop);
        }
        scope(|scope| {
            let second = scope.spawn(|| {
                job.barrier()?;
                has_begun.wait();
                sleep(LONG);
                job.barrier()
            });
            has_begun.wait();
            step(job, &table)?.wait()?;
            second.join().unwrap()
        })
    };
    let with_a_thread_for_rows = |job: &Job| {
        let table = table(job)?;
        if job.rank() == 1 {
            job.barrier()?;
            return step(job, &table)?.wait().map(drop);
        }
        let rows = step(job, &table)?;
        scope(|scope| {
            let loader = scope.spawn(|| rows.wait());
            sleep(LONG);
            job.barrier()?;
            loader.join().unwrap().map(drop)
        })
    };
    let programs: [fn(&Job) -> Result<()>; 3] = [
        with_a_slow_rank_and_a_background_call,
        with_a_thread_for_collectives,
        with_a_thread_for_rows,
    ];
    scope(|scope| {
        for program in programs {
            scope.spawn(move || on_two_ranks(builder(), program).map(Result::unwrap));
        }
    });
}

#[test]
fn a_late_rank_cannot_write_to_a_buffer_whose_allreduce_has_timed_out() {
    let handover = Barrier::new(2);
    let outcomes = on_two_ranks(builder().timeout(Duration::from_secs(2)), |job| {
        let mut buffer = job.buffer::<i32>(10_000)?;
        buffer.fill(1);
        if job.rank() == 1 {
            handover.wait();
            let late = job.start_allreduce(buffer, Sum).wait();
            handover.wait();
            return late.map(drop);
        }
        let outcome = job.allreduce(&mut buffer, Sum);
        let is_kept = buffer.iter().all(|&value| value == 1);
        buffer.fill(7);
        handover.wait();
        handover.wait();
        assert!(is_kept && buffer.iter().all(|&value| value == 7));
        outcome
    });
    assert_eq!(outcomes.map(|it| it.unwrap_err().kind()), [ErrorKind::Timeout, ErrorKind::Aborted]);
}

#[test]
fn a_panic_in_a_background_collective_fails_later_calls_on_all_ranks() {
    struct Panicking(Vec<i32>);
    impl Deref for Panicking {
        type Target = [i32];
        fn deref(&self) -> &[i32] {
            &self.0
        }
    }
    impl DerefMut for Panicking {
        fn deref_mut(&mut self) -> &mut [i32] {
            panic!("out of cheese")
        }
    }
    // A hang must fail the test, so it cannot wait for this thread.
    let (done, outcomes) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        done.send(on_two_ranks(builder(), |job| {
            if job.rank() == 0 {
                drop(job.start_allreduce(Panicking(vec![1]), Sum));
            }
            job.allreduce(&mut [1], Sum)
        }))
    });
    for outcome in outcomes.recv_timeout(6 * LONG).unwrap() {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("a collective panicked: out of cheese"), "{error}");
    }
}
