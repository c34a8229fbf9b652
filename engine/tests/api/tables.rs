//! What can be done with a table besides training it.

use std::collections::BTreeMap;

use rowferry::{Bags, DType, Initializer, LoDTensor, Optimizer, Pooling, Result, Table, Tensor};

use crate::steps::{pull, push, table_of};
use crate::{assert_all_fail_with, assert_close, run, succeed};

/// Each stored row's first value. No row may be on two pages.
pub fn stored(table: &Table) -> Result<BTreeMap<u64, f32>> {
    let mut rows = BTreeMap::new();
    for page in table.scan() {
        let page = page?;
        for (id, row) in page.ids.into_iter().zip(page.values.chunks(table.width())) {
            assert_eq!(rows.insert(id, row[0]), None);
        }
    }
    Ok(rows)
}

#[test]
fn rows_can_be_set_scanned_and_deleted_even_in_a_frozen_table() {
    succeed(3, |job| {
        let table = job.table("frozen", 40).initializer(Initializer::constant(-1.0)).build()?;
        if job.rank() == 1 {
            let ids: Vec<u64> = (0..60_000).chain([7]).collect();
            table.set(&ids, &(0..=60_000).flat_map(|n| [n as f32; 40]).collect::<Vec<_>>())?;
            table.delete(&(10..60_000).step_by(2).chain([10, 1 << 40]).collect::<Vec<_>>())?;
        }
        job.barrier()?;
        let kept = (0..60_000).filter(|id| *id < 10 || id % 2 == 1);
        assert!(
            stored(&table)? == kept.map(|id| (id, if id == 7 { 6e4 } else { id as f32 })).collect()
        );
        assert_eq!(pull(&table, &[10])?, [-1.0; 40]);
        Ok(())
    });
}

#[test]
fn a_row_that_is_set_or_deleted_starts_with_fresh_optimizer_state() {
    succeed(1, |job| {
        let table = table_of(job, 1, 1.0, Optimizer::adagrad(0.5))?;
        push(job, &table, 1.0, &[1, 2, 3], &[3.0; 3])?;
        table.set(&[1], &[8.0])?;
        table.delete(&[2])?;
        push(job, &table, 1.0, &[1, 2, 3], &[4.0; 3])?;
        assert_close(&pull(&table, &[1, 2, 3])?, &[7.5, 0.5, 0.1]);
        assert_all_fail_with(vec![table.set(&[1], &[f32::NAN])], &["id 1 is NaN"]);
        Ok(())
    });
}

#[test]
fn a_scan_sees_each_row_once_while_the_table_grows() {
    succeed(1, |job| {
        let table = table_of(job, 64, 0.0, Optimizer::sgd(1.0))?;
        let add = |first: u64| {
            table.set(&(first..first + 20_000).collect::<Vec<_>>(), &vec![0.0; 20_000 * 64])
        };
        add(0)?;
        let mut seen = Vec::new();
        for (number, page) in (1..).zip(table.scan()) {
            seen.extend(page?.ids.into_iter().filter(|&id| id < 20_000));
            (number < 4).then(|| add(number * 20_000)).transpose()?;
        }
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..20_000));
        Ok(())
    });
}

#[test]
fn a_bounded_table_refuses_other_ids_and_the_job_goes_on() {
    succeed(2, |job| {
        let table =
            job.table("w", 1).height(10).initializer(Initializer::uniform(2.0, 3.0)).build()?;
        assert_all_fail_with(vec![pull(&table, &[9, 10])], &["ids 0 to 9, and no id 10"]);
        assert_all_fail_with(vec![table.set(&[-1i64 as u64], &[0.0])], &["no id -1"]);
        assert!(pull(&table, &[0, 9])?.iter().all(|value| (2.0..=3.0).contains(value)));
        Ok(())
    });
}

/// Long bags travel as they are. The same terms, given one for each id, are merged by the worker.
#[test]
fn bags_that_the_shards_merge_give_the_bits_of_the_workers_merge() {
    const WIDTH: usize = 64;
    let offsets = vec![0, 0, 300, 301, 700];
    for (size, pooling) in [(1, Pooling::Mean), (2, Pooling::Sum), (3, Pooling::Mean)] {
        succeed(size, |job| {
            let declare = |name| job.table(name, WIDTH).optimizer(Optimizer::adagrad(0.1)).build();
            let (pooled, twin) = (declare("pooled")?, declare("twin")?);
            let all: Vec<u64> = (0..1000).collect();
            pooled.set(&all, &[0.5; 1000 * WIDTH]).and(twin.set(&all, &[0.5; 1000 * WIDTH]))?;
            job.barrier()?;

            let id =
                |at: usize| if at.is_multiple_of(2) { 7 } else { (at * 3 + job.rank()) % 1000 };
            let ids = Tensor::from_vec(&[700], (0..700).map(|at| id(at) as i64).collect())?;
            let ids = LoDTensor::new(ids, vec![offsets.clone()])?;
            let wave = |len: usize| (0..len).map(|at| ((at + job.rank()) as f32).sin()).collect();
            let (weights, gradient): (Vec<f32>, Vec<f32>) = (wave(700), wave(4 * WIDTH));
            let bags = Bags::new(&ids, pooling)?.weighted(&weights)?;
            let mut each = Vec::new();
            for (bag, row) in offsets.windows(2).zip(gradient.chunks(WIDTH)) {
                let divisor = if pooling == Pooling::Mean { (bag[1] - bag[0]) as f32 } else { 1.0 };
                for weight in &weights[bag[0]..bag[1]] {
                    each.extend(row.iter().map(|value| weight / divisor * value));
                }
            }

            let rows = [pooled.prefetch(bags.ids())?.wait()?, twin.prefetch(bags.ids())?.wait()?];
            let mut step = job.step(1.0 + job.rank() as f64)?;
            step.pooled_rows(&rows[0], &bags, &gradient).and(step.rows(&rows[1], &each))?;
            step.commit(0.0)?;
            let trained = pull(&pooled, &all)?;
            assert!(trained == pull(&twin, &all)? && trained[7 * WIDTH] != 0.5);
            Ok(())
        });
    }
}

#[test]
fn bags_pool_and_train_as_an_embedding_bag_does() {
    let ids = Tensor::from_vec(&[4, 1], vec![1i64, -2, 1, 3]).unwrap();
    let ids = LoDTensor::new(ids, vec![vec![0, 3], vec![0, 2, 2, 4]]).unwrap();
    let cases = [
        (Pooling::Sum, None, [3.0, 0.0, 5.0], [-9.0, 0.0, -4.0]),
        (Pooling::Mean, None, [1.5, 0.0, 2.5], [-4.0, 1.0, 0.0]),
        (Pooling::Sum, Some([0.5, 2.0, 1.0, -1.0]), [4.5, 0.0, -3.0], [-8.0, -2.0, 12.0]),
    ];
    for (pooling, weights, pooled, trained) in cases {
        succeed(1, |job| {
            let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
            let known = [1, -2i64 as u64, 3];
            table.set(&known, &[1.0, 2.0, 4.0])?;
            let bags = Bags::new(&ids, pooling)?;
            let bags = weights.as_ref().map_or(Ok(bags), |weights| bags.weighted(weights))?;
            let rows = table.prefetch(bags.ids())?.wait()?;
            assert_eq!(rows.pool(&bags)?, pooled);
            assert!(table.prefetch(&[1, 2, 1, 3])?.wait()?.pool(&bags).is_err());
            let mut step = job.step(1.0)?;
            step.pooled_rows(&rows, &bags, &[2.0, 100.0, 8.0])?;
            step.commit(0.0)?;
            assert_eq!(pull(&table, &known)?, trained);
            Ok(())
        });
    }
}

#[test]
fn rows_travel_in_16_bits_but_are_kept_in_32() {
    for (wire, third) in [(DType::BF16, 0.333_984_38), (DType::F16, 0.333_251_95)] {
        succeed(2, |job| {
            let table = job.table("w", 1).initializer(Initializer::constant(0.0)).wire(wire);
            let table = table.optimizer(Optimizer::sgd(1.0)).build()?;
            let ids = [1, 2, 3, 4];
            push(job, &table, 1.0, &ids, &[-1.0 / 3.0; 4])?;
            push(job, &table, 1.0, &ids, &[-1.0 / 65_536.0; 4])?;
            assert_eq!(pull(&table, &ids)?, [third; 4]);
            assert!(stored(&table)?.values().eq(&[third + 1.0 / 65_536.0; 4]));
            Ok(())
        });
    }
    let overflow = run(1, |job| {
        let table = job.table("w", 1).wire(DType::F16).optimizer(Optimizer::sgd(1.0)).build()?;
        push(job, &table, 1.0, &[1], &[1e5])
    });
    assert_all_fail_with(overflow, &["overflows f16"]);
}

#[test]
fn pages_stay_small_when_a_tall_table_has_only_low_ids() {
    succeed(1, |job| {
        let table = job.table("tall", 30).height(1 << 25).build()?;
        table.set(&(0..100_000).collect::<Vec<_>>(), &vec![1.0; 3_000_000])?;
        let pages = table.scan().map(|page| Ok(page?.ids.len())).collect::<Result<Vec<_>>>()?;
        assert!(pages.iter().sum::<usize>() == 100_000 && pages.iter().all(|&ids| ids < 40_000));
        Ok(())
    });
}

#[test]
fn an_update_finds_rows_that_were_created_or_deleted_since_the_read_before_it() {
    succeed(1, |job| {
        let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
        table.set(&[1, 2], &[10.0, 20.0])?;
        let rows = table.prefetch(&[1, 2, 3])?.wait()?;
        table.delete(&[1])?;
        table.set(&[3], &[30.0])?;
        for _ in 0..2 {
            let mut step = job.step(1.0)?;
            step.rows(&rows, &[-1.0; 3])?;
            step.commit(0.0)?;
        }
        assert!(stored(&table)? == [(1, 2.0), (2, 22.0), (3, 32.0)].into());
        Ok(())
    });
}
