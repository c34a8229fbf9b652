//! Steps whose rows and slices of weights go through shared memory, beside the same steps over gRPC.

use std::ops::Range;
use std::path::Path;

use rowferry::{Collective, Dense, ErrorKind, Job, Optimizer, Result, Table, WhenFull};
use xxhash_rust::xxh3::xxh3_64;

use crate::steps::{pull, table_of};
use crate::{assert_all_fail_with, run, run_with, succeed};

const WIDTH: usize = 9;

fn noise(key: [u64; 3]) -> u64 {
    xxh3_64(key.map(u64::to_le_bytes).as_flattened())
}

fn fill(values: &mut [f32], step: u64, rank: u64) {
    for (place, value) in (0..).zip(values) {
        *value = (noise([step, rank, place]) % 2001) as f32 / 1000.0 - 1.0;
    }
}

/// Batches go from empty to several mailboxes' worth. Some steps are clipped, and one has no weight.
fn train(job: &Job, folder: &Path, optimizer: Optimizer, steps: Range<u64>) -> Result<[u128; 2]> {
    let table = job.table("rows", WIDTH).optimizer(Optimizer::adagrad(0.1)).build()?;
    let mut dense = job.dense("dense", &[0.5; 5003], optimizer)?;
    let mut checkpoints = job.checkpoints(folder).resume(true).open()?;
    checkpoints.load(&mut [&mut dense])?;
    let rank = job.rank() as u64;
    let ids = |number: u64| {
        let count = [0, 1, 40, 30_000][noise([number, rank, 0]) as usize % 4];
        Vec::from_iter((0..count).map(|place| noise([number, rank, place]) % 50_000))
    };
    let mut next = table.prefetch(&ids(steps.start))?;
    for number in steps.clone() {
        let rows = next.wait()?;
        let mut step = job.step(if number == 2 { 0.0 } else { 1.0 + rank as f64 })?;
        step.dense_and_rows(&mut dense, &rows, |_, gradient, row_gradients| {
            fill(gradient, number, rank);
            row_gradients.copy_from_slice(rows.distinct_values());
        })?;
        next = step.prefetch(&table, &ids(number + 1))?;
        if number % 5 == 3 { step.hold(0.0)?.apply(0.5)? } else { step.commit(0.0)? }
    }
    checkpoints.save(steps.end, &[&dense], b"")?;
    Ok([table.summary()?.digest, dense.digest()])
}

#[test]
fn shared_memory_gives_the_bits_of_grpc_also_through_a_checkpoint() {
    for (ranks, optimizer) in [
        (1, Optimizer::adam(0.1)),
        (2, Optimizer::sgd(0.1)),
        (3, Optimizer::adam(0.1)),
        (5, Optimizer::adagrad(0.1)),
    ] {
        let digests = |collective, parts: &[Range<u64>]| {
            let folder = tempfile::tempdir().unwrap();
            let mut last = Vec::new();
            for steps in parts {
                let builder = Job::builder().collective(collective);
                last = run_with(builder, ranks, |job| {
                    train(job, folder.path(), optimizer, steps.clone())
                });
            }
            Vec::from_iter(last.into_iter().map(Result::unwrap))
        };
        let expected = digests(Collective::Pserver, &[0..1, 1..10]);
        assert_eq!(digests(Collective::Shm, &[0..6, 6..10]), expected, "{ranks} ranks");
    }
}

#[test]
fn a_lone_rank_on_one_core_has_the_bits_of_one_on_all() {
    let digests = || {
        let folder = tempfile::tempdir().unwrap();
        succeed(1, |job| train(job, folder.path(), Optimizer::adam(0.1), 0..10))
    };
    let expected = digests();
    let mut one_core = rustix::thread::CpuSet::new();
    one_core.set(rustix::thread::sched_getcpu());
    let pinned = std::thread::spawn(move || {
        rustix::thread::sched_setaffinity(None, &one_core).unwrap();
        digests()
    });
    assert_eq!(pinned.join().unwrap(), expected);
}

fn step_on(job: &Job, table: &Table, dense: &mut Dense, ids: &[u64]) -> Result<()> {
    let rows = table.prefetch(ids)?.wait()?;
    let mut step = job.step(1.0)?;
    step.dense_and_rows(dense, &rows, |_, _, gradients| gradients.fill(1.0))?;
    step.commit(0.0)
}

#[test]
fn a_prefetch_from_before_a_step_does_not_see_it() {
    let ids = Vec::from_iter(0..50_000);
    succeed(2, |job| {
        let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
        let mut dense = job.dense("d", &[0.0], Optimizer::sgd(1.0))?;
        let rows = table.prefetch(&ids)?.wait()?;
        let mut step = job.step(1.0)?;
        step.dense_and_rows(&mut dense, &rows, |_, _, gradients| gradients.fill(1.0))?;
        let earlier: Vec<_> = (0..8).map(|_| table.prefetch(&ids)).collect::<Result<_>>()?;
        step.commit(0.0)?;
        for prefetch in earlier {
            assert!(prefetch.wait()?.expand().iter().all(|&value| value == 0.0));
        }
        assert!(pull(&table, &ids)?.iter().all(|&value| value == -1.0));
        Ok(())
    });
}

#[test]
fn a_round_that_a_shard_refuses_ends_all_ranks_with_its_cause() {
    let full = run(3, |job| {
        let table = job.table("w", 1).optimizer(Optimizer::sgd(1.0));
        let table = table.max_memory(30_000, WhenFull::Refuse).build()?;
        let mut dense = job.dense("d", &[0.0], Optimizer::sgd(1.0))?;
        step_on(job, &table, &mut dense, &[1, 2, 3])?;
        step_on(job, &table, &mut dense, &Vec::from_iter(0..10_000))
    });
    assert!(
        full.iter().any(|outcome| outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::Full))
    );
    assert_all_fail_with(full, &["\"w\""]);

    let differing = run(2, |job| {
        let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
        table.set_optimizer(Optimizer::sgd(1.0 + job.rank() as f64))?;
        let mut dense = job.dense("d", &[0.0], Optimizer::sgd(1.0))?;
        step_on(job, &table, &mut dense, &[1, 2, 3])
    });
    assert_all_fail_with(differing, &["\"w\""]);
}

#[test]
fn steps_can_be_taken_inside_the_callers_own_runtime() {
    let ids = Vec::from_iter(0..40_000);
    succeed(2, |job| {
        let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
        let mut dense = job.dense("d", &[0.0], Optimizer::sgd(1.0))?;
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            step_on(job, &table, &mut dense, &ids)?;
            (0..200).try_for_each(|_| step_on(job, &table, &mut dense, &ids[..3]))
        })?;
        assert_eq!(pull(&table, &ids[2..4])?, [-201.0, -1.0]);
        Ok(())
    });
}

#[test]
fn another_threads_prefetch_never_sees_half_a_round() {
    let ids = Vec::from_iter(0..2048);
    succeed(2, |job| {
        let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
        let mut dense = job.dense("d", &[0.0], Optimizer::sgd(1.0))?;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut rows = vec![0.0];
                while rows[0] > -100.0 {
                    rows = pull(&table, &ids).unwrap();
                    assert!(rows.iter().all(|&row| row == rows[0]));
                }
            });
            (0..100).try_for_each(|_| step_on(job, &table, &mut dense, &ids))
        })
    });
}
