//! What a step computes.

use rowferry::{Initializer, Job, Optimizer, Result, Table};

use crate::{assert_close, succeed};

pub fn table_of(job: &Job, width: usize, start: f32, optimizer: Optimizer) -> Result<Table> {
    job.table("w", width).initializer(Initializer::constant(start)).optimizer(optimizer).build()
}

pub fn push(job: &Job, table: &Table, weight: f64, ids: &[u64], gradient: &[f32]) -> Result<()> {
    let rows = table.prefetch(ids)?.wait()?;
    let mut step = job.step(weight)?;
    step.rows(&rows, gradient)?;
    step.commit(0.0)
}

pub fn pull(table: &Table, ids: &[u64]) -> Result<Vec<f32>> {
    Ok(table.prefetch(ids)?.wait()?.expand())
}

/// Three steps on a 3 × 2 table of ones. On several ranks, the first step's two gradients are
/// scaled up and come from different ranks.
fn reference_run(job: &Job, optimizer: Optimizer) -> Result<Vec<f32>> {
    let table = table_of(job, 2, 1.0, optimizer)?;
    let scale = job.size() as f32;
    let steps: [&[(u64, [f32; 2])]; 3] =
        [&[(0, [1.0, 2.0]), (0, [3.0, -2.0])], &[(1, [0.5, -1.0])], &[(0, [-1.0, 1.0])]];
    for gradients in steps {
        let own = gradients.iter().skip(job.rank()).step_by(job.size());
        let (ids, values): (Vec<u64>, Vec<_>) =
            own.map(|(id, g)| (*id, g.map(|g| g * scale))).unzip();
        push(job, &table, 1.0, &ids, values.as_flattened())?;
    }
    pull(&table, &[0, 1, 2])
}

#[test]
fn row_optimizers_reach_their_reference_values() {
    let cases = [
        (Optimizer::sgd(0.1), [0.7, 0.9, 0.95, 1.1]),
        (Optimizer::adagrad(0.1), [0.924254, 0.9, 0.9, 1.1]),
        (Optimizer::adam(0.1), [0.859698, 0.936119, 0.925586, 1.074414]),
        (Optimizer::rowwise_adagrad(0.1), [0.891912, 0.966667, 0.936754, 1.126491]),
        (Optimizer::ftrl(0.1), [0.845683, -0.095346, 0.380962, 0.793835]),
        (Optimizer::ftrl(0.1).l1(1.0).l2(0.5), [0.800820, 0.0, 0.181288, 0.637688]),
        // Row 0 has no L2 in step 2, which lacks it.
        (Optimizer::sgd(0.1).l2(0.5), [0.6225, 0.8025, 0.9, 1.05]),
        (Optimizer::adagrad(0.1).l2(0.5), [0.912132, 0.805463, 0.9, 1.1]),
        (Optimizer::rowwise_adagrad(0.1).l2(0.5), [0.876241, 0.94043, 0.873509, 1.063246]),
        // Steps 2 and 3 have a rate of 0.05 and of 0.1 / 3; sums of squares start at 9.
        (
            Optimizer::adagrad(0.1).lr_decay(1.0).initial_accumulator(9.0),
            [0.926537, 0.989459, 0.991780, 1.015811],
        ),
    ];
    for (optimizer, expected) in cases {
        for ranks in [1, 2, 4] {
            for rows in succeed(ranks, |job| reference_run(job, optimizer)) {
                assert_close(&rows, &[&expected[..], &[1.0, 1.0]].concat());
            }
        }
    }
}

#[test]
fn rows_and_dense_weights_are_averaged_alike() {
    let outcomes = succeed(2, |job| {
        let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
        let mut dense = job.dense("d", &[0.0; 2], Optimizer::sgd(1.0))?;
        let first = 2 * job.rank() as u64;
        let rows = table.prefetch(&[first, first + 1])?.wait()?;
        let mut step = job.step(1.0)?;
        step.dense(&mut dense, |_, gradient| gradient[job.rank()] = 0.5)?;
        step.rows(&rows, &[0.5, 0.5])?;
        let next = step.prefetch(&table, &[0, 1, 2, 3])?;
        step.commit(0.0)?;
        Ok([next.wait()?.expand(), dense.weights().to_vec()].concat())
    });
    assert_eq!(outcomes, [[-0.25; 6]; 2]);
}

#[test]
fn uneven_batches_count_by_weight_and_an_empty_one_is_skipped_even_if_nan() {
    let outcomes = succeed(3, |job| {
        let (weight, gradient) = [(1.0, 8.0), (3.0, 4.0), (0.0, f32::NAN)][job.rank()];
        let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
        let mut dense = job.dense("d", &[0.0], Optimizer::sgd(1.0))?;
        let rows = table.prefetch(&[9])?.wait()?;
        let mut step = job.step(weight)?;
        step.dense(&mut dense, |_, out| out[0] = gradient)?;
        step.rows(&rows, &[gradient])?;
        step.commit(gradient)?;
        Ok([pull(&table, &[9])?[0], dense.weights()[0]])
    });
    assert_eq!(outcomes, [[-5.0; 2]; 3]);
}

#[test]
fn a_step_in_which_no_rank_has_examples_changes_nothing() {
    let outcomes = succeed(2, |job| {
        let table = table_of(job, 1, 1.0, Optimizer::adagrad(0.1))?;
        let mut dense = job.dense("d", &[1.0], Optimizer::adam(0.1))?;
        for weight in [0.0, 1.0] {
            let mut step = job.step(weight)?;
            step.dense(&mut dense, |_, gradient| gradient[0] = 3.0)?;
            step.commit(0.0)?;
        }
        Ok((table.summary()?.rows, dense.weights()[0]))
    });
    for (rows, weight) in outcomes {
        // Adam's first step, and only its first, moves a weight by exactly the rate.
        assert_close(&[rows as f32, weight], &[0.0, 0.9]);
    }
}

#[test]
fn dense_weights_start_from_the_first_rank() {
    let weights = succeed(3, |job| {
        let dense = job.dense("d", &[job.rank() as f32 + 5.0], Optimizer::sgd(1.0))?;
        Ok(dense.weights()[0])
    });
    assert_eq!(weights, [5.0; 3]);
}

#[test]
fn an_unseen_id_reads_alike_everywhere_and_stores_nothing() {
    let ids = [0, 1, u64::MAX, 1 << 63];
    let read = |ranks, name, seed| {
        let reads = succeed(ranks, |job| {
            let table = job.table(name, 5).seed(seed).optimizer(Optimizer::sgd(1.0)).build()?;
            let first = pull(&table, &ids)?;
            assert_eq!((pull(&table, &ids)?, table.summary()?.rows), (first.clone(), 0));
            job.barrier()?;
            push(job, &table, 1.0, &ids, &[0.0; 20])?;
            assert_eq!((pull(&table, &ids)?, table.summary()?.rows), (first.clone(), 4));
            Ok(first)
        });
        assert!(reads.iter().all(|read| *read == reads[0]));
        reads[0].clone()
    };
    let reference = read(1, "a", 0);
    assert_eq!(read(3, "a", 0), reference);
    assert_ne!(read(1, "b", 0), reference);
    assert_ne!(read(1, "a", 1), reference);
}

#[test]
fn the_digest_follows_the_weights_and_not_the_sharding() {
    let digest = |ranks, last: f32| {
        succeed(ranks, |job| {
            let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
            let ids: Vec<u64> = (0..1000).collect();
            let gradient: Vec<f32> = (1..1000).map(|n| n as f32).chain([last]).collect();
            push(job, &table, f64::from(job.rank() == 0), &ids, &gradient)?;
            table.summary()
        })[0]
    };
    assert_eq!(digest(1, 0.5), digest(3, 0.5));
    assert_ne!(digest(1, 0.5).digest, digest(1, 0.500_000_1).digest);
}

#[test]
fn a_schedule_changes_the_rate_from_the_next_step() {
    let rows = succeed(2, |job| {
        let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
        push(job, &table, 1.0, &[1], &[1.0])?;
        table.set_optimizer(Optimizer::sgd(0.25))?;
        push(job, &table, 1.0, &[1], &[1.0])?;
        assert!(table.set_optimizer(Optimizer::adagrad(0.25)).is_err());
        pull(&table, &[1])
    });
    assert_eq!(rows, [[-1.25]; 2]);
}

#[test]
fn several_tables_share_one_prefetch_and_one_step() {
    let outcomes = succeed(2, |job| {
        let zeros = Initializer::constant(0.0);
        let table = |name, width| {
            job.table(name, width).initializer(zeros).optimizer(Optimizer::sgd(1.0)).build()
        };
        let narrow = table("narrow", 1)?;
        let wide = table("wide", 2)?;
        let mut step = job.step(1.0)?;
        for fetching in job.prefetch(&[(&narrow, &[4]), (&wide, &[4]), (&narrow, &[4, 5])])? {
            step.distinct_rows(&fetching.wait()?, |gradient| gradient.fill(1.0))?;
        }
        step.commit(0.0)?;
        Ok([pull(&narrow, &[4, 5])?, pull(&wide, &[4])?])
    });
    assert_eq!(outcomes, [[[-2.0, -1.0], [-1.0, -1.0]]; 2]);
}

#[test]
fn digests_match_those_worked_out_with_the_reference_xxhash() {
    let digests = succeed(2, |job| {
        let table = table_of(job, 2, 1.0, Optimizer::sgd(1.0))?;
        push(job, &table, 1.0, &[7, u64::MAX], &[0.5, 2.0, 0.0, 1.0])?;
        Ok([table.summary()?.digest, job.dense("d", &[1.0, 2.0], Optimizer::sgd(1.0))?.digest()])
    });
    assert_eq!(
        digests[0],
        [0xdf7393f8a1552ec712e8f7d010818157, 0xd65e9f84c4f186945fa37ac1a25bcd2f]
    );
}

#[test]
fn a_hyperparameter_that_the_rule_lacks_is_refused() {
    let strays = [
        (Optimizer::sgd(0.1).eps(1e-8), "Sgd has no `eps`"),
        (Optimizer::adam(0.1).lr_decay(0.5), "Adam has no `lr_decay`"),
        (Optimizer::adam(0.1).initial_accumulator(0.1), "Adam has no `initial_accumulator`"),
        (Optimizer::ftrl(0.1).betas(0.5, 0.5), "Ftrl has no `betas`"),
        (Optimizer::adagrad(0.1).l1(0.1), "Adagrad has no `l1`"),
        (Optimizer::adamw(0.1).l2(0.1), "AdamW has no `l2`"),
        (Optimizer::adam(0.1).beta(0.9), "Adam has no `beta`"),
    ];
    succeed(1, |job| {
        for (optimizer, phrase) in strays {
            let table = job.table("rows", 1).optimizer(optimizer).build().map(drop);
            let dense = job.dense("head", &[0.0], optimizer).map(drop);
            crate::assert_all_fail_with(vec![table, dense], &[phrase]);
        }
        Ok(())
    });
}
