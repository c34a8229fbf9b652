//! The rules that move all rows, and the calls that cover a whole table.

use rowferry::{Initializer, Job, Metric, Optimizer, Result, Table};

use crate::steps::{pull, push};
use crate::{assert_all_fail_with, assert_close, succeed};

const HEIGHT: u64 = 6;

fn ones(job: &Job, name: &str, optimizer: Optimizer) -> Result<Table> {
    let table = job.table(name, 1).initializer(Initializer::constant(1.0));
    table.height(HEIGHT).optimizer(optimizer).build()
}

/// Row 0 has a gradient in every step, each later one less often, and the last in none.
fn gradient(step: u64) -> (Vec<u64>, Vec<f32>) {
    let periods = [1, 7, 150, 1000, 4500];
    let ids = (0..HEIGHT - 1).filter(|&id| step.is_multiple_of(periods[id as usize]));
    ids.map(|id| (id, ((step + id) % 5) as f32 - 1.9)).unzip()
}

/// The formulas of `torch.optim`'s documentation, for one weight: `(w, m, v)` from the step and `g`.
type Formula = fn([f64; 3], i32, f64) -> [f64; 3];

fn adam([w, m, v]: [f64; 3], step: i32, g: f64) -> [f64; 3] {
    let (m, v) = (0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g);
    let root = (v / (1.0 - 0.999f64.powi(step))).sqrt();
    [w - m / (1.0 - 0.9f64.powi(step)) / (root + 1e-8) / 1024.0, m, v]
}

fn rules() -> [(Optimizer, Formula); 5] {
    // Powers of two lose nothing as f32.
    let (lr, decay) = (1.0 / 1024.0, 0.125);
    [
        (Optimizer::dense_adam(lr), adam),
        (Optimizer::adamw(lr).weight_decay(decay), |[w, m, v], step, g| {
            adam([w * (1.0 - 0.125 / 1024.0), m, v], step, g)
        }),
        (Optimizer::dense_adam(lr).weight_decay(decay), |own, step, g| {
            adam(own, step, g + own[0] / 8.0)
        }),
        (Optimizer::sgd(lr).weight_decay(decay), |[w, ..], _, g| {
            [w - (g + w / 8.0) / 1024.0, 0.0, 0.0]
        }),
        (
            Optimizer::sgd(lr).momentum(0.75).nesterov(true).weight_decay(decay),
            |[w, m, _], _, g| {
                let g = g + w / 8.0;
                [w - (g + 0.75 * (0.75 * m + g)) / 1024.0, 0.75 * m + g, 0.0]
            },
        ),
    ]
}

/// It takes more steps than a table's history holds, and so crosses a pass over all rows.
#[test]
fn tables_and_dense_weights_follow_the_dense_formulas() {
    const STEPS: u64 = 4600;
    let folder = tempfile::tempdir().unwrap();
    let train = |ranks, steps: std::ops::Range<u64>| {
        let found = succeed(ranks, |job| {
            let mut checkpoints = job.checkpoints(&folder).resume(true).open()?;
            let (mut tables, mut dense) = (Vec::new(), Vec::new());
            for (number, (optimizer, _)) in rules().into_iter().enumerate() {
                tables.push(ones(job, &format!("table {number}"), optimizer)?);
                dense.push(job.dense(
                    &format!("dense {number}"),
                    &[1.0; HEIGHT as usize],
                    optimizer,
                )?);
            }
            checkpoints.load(&mut dense.iter_mut().collect::<Vec<_>>())?;
            for number in steps.clone() {
                let (ids, values) = gradient(number);
                let lookups: Vec<_> = tables.iter().map(|table| (table, &ids[..])).collect();
                let fetched = job.prefetch(&lookups)?;
                let mut step = job.step(1.0)?;
                for (rows, dense) in fetched.into_iter().zip(&mut dense) {
                    step.rows(&rows.wait()?, &values)?;
                    step.dense(dense, |_, out| {
                        for (&id, &value) in ids.iter().zip(&values) {
                            out[id as usize] = value;
                        }
                    })?;
                }
                step.commit(0.0)?;
                if (number + 1) % 300 == 0 || number + 1 == steps.end {
                    checkpoints.save(number + 1, &dense.iter().collect::<Vec<_>>(), b"")?;
                }
            }
            let all: Vec<u64> = (0..HEIGHT).collect();
            let both = |(table, dense): (_, &rowferry::Dense)| {
                Ok([pull(table, &all)?, dense.weights().to_vec()])
            };
            tables.iter().zip(&dense).map(both).collect::<Result<Vec<_>>>()
        });
        found.into_iter().next().unwrap()
    };
    train(2, 0..350);
    train(1, 350..4250);
    for (found, (_, formula)) in train(2, 4250..STEPS).into_iter().zip(rules()) {
        let mut rows = [[1.0, 0.0, 0.0]; HEIGHT as usize];
        for step in 0..STEPS {
            let (ids, values) = gradient(step);
            for (id, row) in (0..).zip(&mut rows) {
                let g = ids.iter().position(|&other| other == id).map_or(0.0, |at| values[at]);
                *row = formula(*row, step as i32 + 1, g.into());
            }
        }
        for weights in found {
            assert_close(&weights, &rows.map(|[weight, ..]| weight as f32));
        }
    }
}

#[test]
fn a_penalty_reaches_every_row_and_counts_in_the_norm() {
    succeed(2, |job| {
        let table = ones(job, "table", Optimizer::sgd(0.5))?;
        if job.rank() == 0 {
            table.set(&[1, 2], &[-2.0, 0.0])?;
        }
        job.barrier()?;
        let norms = table.norms()?;
        assert_eq!((norms.magnitudes, norms.squares, norms.largest), (6.0, 8.0, 2.0));
        let rows = table.prefetch(&[0])?.wait()?;
        let mut step = job.step(1.0)?;
        step.rows(&rows, &[1.0])?;
        // The mean of the ranks' penalties is 0.5 and 1.
        step.penalty(&table, job.rank() as f32, 1.0)?;
        let held = step.hold(0.0)?;
        assert_eq!(held.norm(), (2.0 * 2.5 * 2.5 + 3.0 * 1.5 * 1.5f64).sqrt());
        held.apply(0.5)?;
        assert_eq!(pull(&table, &[0, 1, 2, 5])?, [0.375, -1.375, 0.0, 0.625]);
        Ok(())
    });
}

#[test]
fn the_best_rows_and_the_norms_are_the_same_on_any_number_of_shards() {
    let found = [1, 3].map(|ranks| {
        let found = succeed(ranks, |job| {
            let table = job.table("table", 5).height(9000).build()?;
            let query = [1.0, -2.0, 0.0, 0.5, 3.0];
            let rows = pull(&table, &(0..9000).collect::<Vec<_>>())?;
            let score =
                |id: &usize| rows[id * 5..][..5].iter().zip(query).map(|(a, b)| a * b).sum::<f32>();
            let mut expected: Vec<usize> = (0..9000).collect();
            expected.sort_by(|a, b| score(b).total_cmp(&score(a)));
            let best = table.top_k(&query, 20, Metric::Dot)?.remove(0);
            assert!(best.iter().map(|it| it.id as usize).eq(expected[..20].iter().copied()));
            assert_all_fail_with(vec![table.top_k(&query[1..], 1, Metric::Cosine)], &["width 5"]);
            Ok((best, table.norms()?))
        });
        found.into_iter().next()
    });
    assert_eq!(found[0], found[1]);
}

#[test]
fn new_weights_can_keep_their_state_and_a_dropped_table_frees_its_name() {
    succeed(2, |job| {
        let table = ones(job, "table", Optimizer::sgd(1.0).momentum(0.5))?;
        push(job, &table, 1.0, &[3], &[4.0])?;
        push(job, &table, 1.0, &[], &[])?;
        assert_eq!(table.optimizer_state(&[3, 0, 3])?, (vec![2.0, 0.0, 2.0], 2));
        job.barrier()?;
        table.set_weights(&[3], &[10.0])?;
        push(job, &table, 1.0, &[], &[])?;
        assert_eq!(pull(&table, &[3])?, [9.0]);
        job.drop_table(&table)?;
        let anew = ones(job, "table", Optimizer::sgd(1.0))?;
        assert_eq!(pull(&anew, &[3])?, [1.0]);
        assert_all_fail_with(vec![pull(&table, &[3])], &["was dropped"]);
        Ok(())
    });
}
