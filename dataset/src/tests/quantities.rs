use std::collections::HashMap;

use proptest::prelude::*;

use super::*;

/// The id of each of `asked`, for a model of `values`.
fn buckets(values: &[f64], asked: &[f64]) -> Vec<u64> {
    let text = column(values.iter().map(|value| format!("{value:e}")));
    let log = Log::new(&text).tested_on(column([1])).flag("--numeric", "x");
    log.ids_of(column(asked.iter().map(|value| format!("{value:e}")))).unwrap()
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn buckets_are_about_equally_full_at_any_scale(exponent in -280..280, offset in -1e6..1e6, power in 1..4) {
        let values: Vec<f64> = (0..3000).map(|n| 10f64.powi(exponent) * (offset + f64::from(n).powi(power))).collect();
        let ids = buckets(&values, &values);
        let sizes: Vec<usize> = ids.chunk_by(u64::eq).map(<[u64]>::len).collect();
        prop_assert!(sizes.len() >= 15 && sizes.iter().all(|size| (40..=300).contains(size)), "{sizes:?}");
    }
}

#[test]
fn frequent_values_and_sentinels_share_their_bucket_with_no_other() {
    let mut values: Vec<f64> = (1..10_000).map(|n| f64::from(n) / 1e4 + 1e-5).collect();
    let apart = [(-999.0, 20), (-998.0, 20), (0.0, 9000), (0.5, 30), (f64::INFINITY, 20)];
    for (value, count) in apart {
        values.extend(vec![value; count]);
    }
    let mut sizes = HashMap::new();
    for id in buckets(&values, &values) {
        *sizes.entry(id).or_insert(0) += 1;
    }
    for (value, count) in apart {
        assert_eq!(sizes[&buckets(&values, &[value])[0]], count, "{value}");
    }
    assert!(sizes.len() > 20, "{sizes:?}");
}

#[test]
fn a_value_that_went_through_float32_keeps_its_bucket() {
    let mut values: Vec<f64> = (0..500).map(|n| f64::from(n) / 499.0).collect();
    values.extend([0.1, 0.3, 0.7].repeat(100));
    let rounded: Vec<f64> = values.iter().map(|&value| f64::from(value as f32)).collect();
    assert_eq!(buckets(&values, &rounded), buckets(&values, &values));
}

#[test]
fn the_shortcut_for_small_counts_agrees_with_the_float_parser() {
    let log = Log::new(column(0..1100)).flag("--numeric", "x");
    let ids = |spell: fn(i32) -> String| log.ids_of(column((0..1100).map(spell))).unwrap();
    assert_eq!(ids(|count| format!("{count}")), ids(|count| format!("{count}.000")));
    assert_eq!(ids(|count| format!("{count:03}")), ids(|count| format!("{count}.000")));
}

#[test]
fn beyond_a_frequent_value_is_another_bucket_unless_the_values_are_a_series() {
    let found = buckets(&[-999.0, 1.25, 1.5, 7.0].repeat(50), &[-5000.0, -999.0, 7.0, 9.0]);
    assert!(found[0] != found[1] && found[2] != found[3], "{found:?}");
    let years =
        buckets(&[2021.0, 2022.0, 2023.0].repeat(50), &[2020.0, 2021.0, 2023.0, 2024.0, 2.0]);
    assert_ne!(years[4], years[0]);
    assert!(years[0] == years[1] && years[1] != years[2] && years[2] == years[3], "{years:?}");
}
