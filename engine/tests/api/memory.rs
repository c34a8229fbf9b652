//! Admission, eviction and memory caps.

use std::collections::{BTreeMap, BTreeSet};

use rowferry::{ErrorKind, Initializer, Job, Optimizer, TableBuilder, WhenFull};
use rowferry_kernels::mix64;

use crate::steps::{pull, push};
use crate::tables::stored;
use crate::{assert_all_fail_with, run, succeed};

/// Each update adds 1 to a row, given a gradient of -1.
fn counting_table(job: &Job, width: usize) -> TableBuilder<'_> {
    job.table("w", width).initializer(Initializer::constant(0.0)).optimizer(Optimizer::sgd(1.0))
}

#[test]
fn admission_and_age_follow_a_plain_model_at_any_shard_count() {
    const IDS: u64 = 3000;
    for (min_count, max_age, ranks) in
        [(1, 1, 1), (3, 4, 1), (3, 4, 3), (2, 13, 2), (1, 9, 4), (4, 1000, 2)]
    {
        succeed(ranks, |job| {
            let table = counting_table(job, 1).min_count(min_count).max_age(max_age).build()?;
            // For each id: the steps that had it since it last expired, and the last of them.
            let mut model: BTreeMap<u64, (u32, u32)> = BTreeMap::new();
            for step in 1..=40 {
                let draw =
                    |n: u64| mix64(u64::from(step) << 32 | n) % IDS * (mix64(n + 1) % 100) / 100;
                let ids: Vec<u64> =
                    (0..600).map(draw).collect::<BTreeSet<_>>().into_iter().collect();
                // Rank 1 repeats rank 0, which is still one sighting.
                push(job, &table, f64::from(job.rank() < 2), &ids, &vec![-1.0; ids.len()])?;
                for id in ids {
                    let (seen, last) = model.entry(id).or_default();
                    (*seen, *last) = (*seen + 1, step);
                }
                model.retain(|_, (_, last)| step - *last < max_age);
                let admitted = model.iter().filter(|(_, (seen, _))| *seen >= min_count);
                let rows: BTreeMap<u64, f32> =
                    admitted.map(|(&id, (seen, _))| (id, (seen + 1 - min_count) as f32)).collect();
                assert!(stored(&table)? == rows, "step {step}");
                let all: Vec<u64> = (0..IDS).collect();
                assert!(
                    pull(&table, &all)?
                        .into_iter()
                        .eq(all.iter().map(|id| rows.get(id).copied().unwrap_or(0.0)))
                );
            }
            Ok(())
        });
    }
}

#[test]
fn expired_rows_make_room_so_a_stream_of_new_ids_fits_a_small_cap() {
    succeed(2, |job| {
        let table =
            counting_table(job, 16).max_age(8).max_memory(1_400_000, WhenFull::Refuse).build()?;
        for step in 0..150 {
            push(
                job,
                &table,
                1.0,
                &(step * 1000..(step + 1) * 1000).collect::<Vec<_>>(),
                &[-1.0; 16_000],
            )?;
        }
        assert!(stored(&table)?.into_keys().eq(142_000..150_000));
        Ok(())
    });
}

#[test]
fn a_cap_that_evicts_keeps_the_rows_in_use() {
    for min_count in [1, 2] {
        succeed(2, |job| {
            let table = counting_table(job, 16)
                .min_count(min_count)
                .max_memory(1 << 20, WhenFull::Evict)
                .build()?;
            for step in 0..200 {
                // Each passing id comes in two steps.
                let ids: Vec<u64> = (1000 + step * 250..1500 + step * 250).chain(0..100).collect();
                push(job, &table, 1.0, &ids, &[-1.0; 600 * 16])?;
            }
            let rows = stored(&table)?;
            assert!((7000..(1 << 20) / 90).contains(&rows.len()), "{}", rows.len());
            assert!((0..100).all(|id| rows[&id] == (201 - min_count) as f32));
            assert!((48_000..51_000).all(|id| rows.contains_key(&id)));
            assert!(rows.range(1000..30_000).count() < 20);
            Ok(())
        });
    }
}

#[test]
fn a_step_larger_than_an_evicting_cap_keeps_what_fits() {
    succeed(1, |job| {
        let table = counting_table(job, 1).max_memory(34_000, WhenFull::Evict).build()?;
        push(job, &table, 1.0, &(0..50_000).collect::<Vec<_>>(), &[-1.0; 50_000])?;
        assert_eq!(table.summary()?.rows, 1000);
        Ok(())
    });
}

#[test]
fn a_cap_that_refuses_ends_the_job_with_advice() {
    let outcomes = run(2, |job| {
        let table = counting_table(job, 16).max_memory(100_000, WhenFull::Refuse).build()?;
        push(job, &table, 1.0, &(0..800).collect::<Vec<_>>(), &[-1.0; 800 * 16])?;
        assert_eq!(table.summary()?.rows, 800);
        push(job, &table, 1.0, &(500..1500).collect::<Vec<_>>(), &[-1.0; 1000 * 16])
    });
    assert!(
        outcomes
            .iter()
            .any(|outcome| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Full))
    );
    assert_all_fail_with(outcomes, &["table \"w\" is full", "raise the cap"]);
}

#[test]
fn setting_more_rows_than_an_evicting_cap_holds_is_an_error() {
    let outcomes = run(1, |job| {
        let frozen = job.table("w", 16).max_memory(1 << 20, WhenFull::Evict).build()?;
        frozen.set(&(0..30_000).collect::<Vec<_>>(), &vec![1.0; 30_000 * 16])
    });
    assert_all_fail_with(outcomes, &["no room"]);
}
