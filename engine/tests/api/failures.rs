//! Misuse and bad numbers end in a clear error on every rank.

use std::time::Duration;

use rowferry::{ErrorKind, Job, Optimizer, ReduceOp};

use crate::steps::{pull, push, table_of};
use crate::{assert_all_fail_with, run, run_with, succeed};

#[test]
fn a_nan_on_one_rank_stops_every_rank() {
    let cases = [
        (0, "the loss is NaN"),
        (1, "gradient of \"d\" is NaN"),
        (2, "id 7 in table \"w\" is NaN"),
    ];
    for (place, phrase) in cases {
        let outcomes = run(2, |job| {
            let value = |here| if job.rank() == 1 && here == place { f32::NAN } else { 1.0 };
            let table = table_of(job, 1, 1.0, Optimizer::sgd(0.1))?;
            let mut dense = job.dense("d", &[0.0], Optimizer::sgd(0.1))?;
            let rows = table.prefetch(&[7])?.wait()?;
            let mut step = job.step(1.0)?;
            step.dense(&mut dense, |_, gradient| gradient[0] = value(1))?;
            step.rows(&rows, &[value(2)])?;
            step.commit(value(0))?;
            // This would return only if the round had been applied.
            panic!("the step went through: {:?}", pull(&table, &[7])?);
        });
        assert_eq!(outcomes[1].as_ref().unwrap_err().kind(), ErrorKind::NonFinite);
        assert_all_fail_with::<()>(outcomes, &[phrase]);
    }
}

#[test]
fn a_rank_that_runs_out_of_batches_is_named() {
    let rows_only = run(2, |job| {
        let table = table_of(job, 1, 1.0, Optimizer::sgd(0.1))?;
        (job.rank()..3).try_for_each(|_| push(job, &table, 1.0, &[1], &[1.0]))
    });
    assert_all_fail_with(rows_only, &["rank 1 finished after 2 row updates"]);
    let dense_only =
        run(2, |job| (job.rank()..3).try_for_each(|_| job.allreduce(&mut [1], ReduceOp::Sum)));
    assert_all_fail_with(dense_only, &["rank 1 finished after 2 collectives"]);
}

#[test]
fn a_live_rank_that_never_comes_is_named_at_the_timeout() {
    let outcomes = run_with(Job::builder().timeout(Duration::from_secs(2)), 2, |job| {
        if job.rank() == 1 {
            std::thread::sleep(Duration::from_secs(4));
        }
        job.named("late").barrier()
    });
    assert_eq!(outcomes[0].as_ref().unwrap_err().kind(), ErrorKind::Timeout);
    assert_all_fail_with(outcomes, &["`late`", "no word from rank 1"]);
}

#[test]
fn ranks_that_declare_or_train_a_table_differently_are_refused() {
    let widths = run(2, |job| job.table("w", 4 + job.rank()).build().map(drop));
    let refusal = widths.iter().filter_map(|outcome| outcome.as_ref().err());
    let refusal = refusal.map(ToString::to_string).find(|message| message.contains("exists with"));
    assert!(
        refusal.is_some_and(|message| message.contains("width 4") && message.contains("width 5"))
    );

    let rates = run(2, |job| {
        let table = table_of(job, 1, 1.0, Optimizer::sgd([0.25, 0.5][job.rank()]))?;
        push(job, &table, 1.0, &[1], &[1.0])
    });
    assert_all_fail_with(rates, &["lr: 0.25", "lr: 0.5", "same hyperparameters"]);
}

#[test]
fn ranks_with_different_dense_optimizers_are_refused() {
    let outcomes = run(2, |job| {
        let mut dense = job.dense("d", &[1.0], Optimizer::sgd([0.25, 0.5][job.rank()]))?;
        let mut step = job.step(1.0)?;
        step.dense(&mut dense, |_, gradient| gradient[0] = 1.0)?;
        step.commit(0.0)
    });
    assert_all_fail_with(outcomes, &["`d, Sgd lr 0.25`", "`d, Sgd lr 0.5`"]);
}

#[test]
fn finite_gradients_whose_sum_overflows_do_not_reach_a_row() {
    let outcomes = run(1, |job| {
        let table = table_of(job, 1, 1.0, Optimizer::sgd(1.0))?;
        let rows = table.prefetch(&[7])?.wait()?;
        let mut step = job.step(1.0)?;
        (0..2).try_for_each(|_| step.rows(&rows, &[f32::MAX]))?;
        step.commit(0.0)
    });
    assert_all_fail_with(outcomes, &["id 7 add up to inf"]);
}

#[test]
fn a_bad_argument_is_refused_and_the_job_goes_on() {
    succeed(1, |job| {
        let table = table_of(job, 2, 1.0, Optimizer::sgd(1.0))?;
        let frozen = job.table("frozen", 1).build()?.prefetch(&[1])?.wait()?;
        let rows = table.prefetch(&[1])?.wait()?;
        let mut step = job.step(1.0)?;
        let refusals = [
            (job.table("flat", 0).build().map(drop), "width is 0"),
            (job.dense("w", &[0.0], Optimizer::sgd(1.0)).map(drop), "taken"),
            (job.dense("d", &[0.0], Optimizer::sgd(f64::NAN)).map(drop), "lr is NaN"),
            (job.step(-1.0).map(drop), "weight is -1"),
            (step.rows(&rows, &[1.0]), "has 1 values, but 1 rows of width 2 need 2"),
            (step.rows(&frozen, &[1.0]), "frozen"),
            (step.prefetch(&table, &[1])?.wait().map(drop), "after that step's `commit`"),
        ];
        for (outcome, phrase) in refusals {
            assert_eq!(outcome.as_ref().unwrap_err().kind(), ErrorKind::Invalid);
            assert_all_fail_with(vec![outcome], &[phrase]);
        }
        step.rows(&rows, &[1.0, 2.0])?;
        step.commit(0.0)?;
        assert_eq!(pull(&table, &[1])?, [0.0, -1.0]);
        Ok(())
    });
}

#[test]
fn a_gradient_whose_square_would_overflow_and_a_row_past_f16_are_refused() {
    for optimizer in [Optimizer::ftrl(0.1), Optimizer::adam(0.1), Optimizer::adagrad(0.1)] {
        let outcomes =
            run(1, |job| push(job, &table_of(job, 1, 1.0, optimizer)?, 1.0, &[7], &[-1e20]));
        assert_all_fail_with(outcomes, &["id 7", "is -1e20"]);
    }
    let outcomes = run(1, |job| {
        let table = job.table("w", 1).wire(rowferry::DType::F16).build()?;
        table.set(&[1], &[1e5]).and_then(|()| pull(&table, &[1]))
    });
    assert_all_fail_with(outcomes, &["100000, which f16 cannot"]);
}
