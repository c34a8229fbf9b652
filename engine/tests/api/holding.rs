//! Steps in two phases: clipping and skipping.

use rowferry::{HeldStep, Job, Optimizer, Result};

use crate::steps::{pull, push, table_of};
use crate::{assert_all_fail_with, assert_close, run, succeed};

#[test]
fn clipping_goes_by_the_norm_of_dense_and_row_gradients_merged() {
    let outcomes = succeed(2, |job| {
        let table = table_of(job, 2, 0.0, Optimizer::sgd(1.0))?;
        let mut dense = job.dense("d", &[0.0], Optimizer::sgd(1.0))?;
        let rows = table.prefetch(&[1, 2])?.wait()?;
        let mut step = job.step(1.0)?;
        step.dense(&mut dense, |_, gradient| gradient[0] = [20.0, 4.0][job.rank()])?;
        step.rows(&rows, &[[10.0, 7.0, 0.0, 8.0], [-4.0, -7.0, 0.0, 0.0]][job.rank()])?;
        let next = step.prefetch(&table, &[1, 2])?;
        let held = step.hold(0.0)?;
        assert_eq!((held.norm(), pull(&table, &[1])?), (13.0, vec![0.0; 2]));
        held.apply(0.5)?;
        Ok([next.wait()?.expand(), dense.weights().to_vec()].concat())
    });
    assert_eq!(outcomes, [[-1.5, 0.0, 0.0, -2.0, -6.0]; 2]);
}

#[test]
fn a_skipped_step_leaves_no_row_state_or_step_count_behind() {
    for weights in succeed(2, |job| {
        let table = table_of(job, 1, 1.0, Optimizer::adam(0.1))?;
        let mut dense = job.dense("d", &[1.0], Optimizer::adam(0.1))?;
        for (gradient, skips) in [(-50.0, true), (2.0, false)] {
            let rows = table.prefetch(&[1])?.wait()?;
            assert_eq!(table.summary()?.rows, 0);
            let mut step = job.step(1.0)?;
            step.dense(&mut dense, |_, out| out[0] = gradient)?;
            step.rows(&rows, &[gradient])?;
            let held = step.hold(0.0)?;
            if skips { held.skip()? } else { held.apply(1.0)? }
        }
        Ok([pull(&table, &[1])?[0], dense.weights()[0]])
    }) {
        // Only Adam's first step moves a weight by exactly the rate.
        assert_close(&weights, &[0.9, 0.9]);
    }
}

#[test]
fn the_norm_has_the_same_bits_at_any_shard_count() {
    let norm = |ranks| {
        succeed(ranks, |job| {
            let table = table_of(job, 3, 0.0, Optimizer::sgd(1.0))?;
            let rows = table.prefetch(&(0..5000).collect::<Vec<_>>())?.wait()?;
            let mut step = job.step(f64::from(job.rank() == 0))?;
            step.rows(&rows, &(0..15_000).map(|n| (n as f32).tan()).collect::<Vec<_>>())?;
            let held = step.hold(0.0)?;
            let norm = held.norm();
            held.skip().map(|()| norm)
        })
    };
    let alone = norm(1)[0];
    let plain = (0..15_000).map(|n| f64::from((n as f32).tan()).powi(2)).sum::<f64>();
    assert!((alone - plain.sqrt()).abs() < 1e-9 * alone);
    assert_eq!([norm(2), norm(5)].concat(), [alone; 7]);
}

#[test]
fn ranks_that_end_a_step_differently_are_refused() {
    let decide = |job: &Job, held: HeldStep<'_>| -> Result<()> {
        if job.rank() == 0 { held.skip() } else { held.apply(0.5) }
    };
    let with_table = run(2, |job| {
        table_of(job, 1, 1.0, Optimizer::sgd(1.0))?;
        decide(job, job.step(1.0)?.hold(0.0)?)
    });
    assert_all_fail_with(with_table, &["Drop", "Commit(0.5)"]);
    assert_all_fail_with(
        run(2, |job| decide(job, job.step(1.0)?.hold(0.0)?)),
        &["`skip`", "`apply × 0.5`"],
    );
    let one_holds = run(2, |job| {
        let table = table_of(job, 1, 1.0, Optimizer::sgd(1.0))?;
        if job.rank() == 0 {
            push(job, &table, 1.0, &[], &[])
        } else {
            job.step(1.0)?.hold(0.0)?.skip()
        }
    });
    assert_all_fail_with(one_holds, &["Apply", "Hold"]);
}
