use std::collections::HashMap;

use super::*;
use crate::metrics::auc;

#[test]
fn single_ids_explain_little_of_the_demos_signal() {
    let data = Dataset::open(&Source::Demo).unwrap();
    assert_eq!((data.train_rows(), data.test_rows(), data.single_fields()), (180_000, 20_000, 6));
    let train = data.train_batches(ALONE, 180_000, 0, 0).next().unwrap().unwrap();
    let mut seen: HashMap<u64, (f32, f32)> = HashMap::new();
    for (ids, label) in train.ids.chunks(6).zip(&train.labels) {
        for &id in ids {
            let (clicks, rows) = seen.entry(id).or_default();
            (*clicks, *rows) = (*clicks + label, *rows + 1.0);
        }
    }
    let test = data.test_batches(ALONE, 20_000).next().unwrap().unwrap();
    let click_rate = |id: &u64| seen[id].0 / seen[id].1;
    let scores: Vec<f32> = test.ids.chunks(6).map(|ids| ids.iter().map(click_rate).sum()).collect();
    let (linear, best) = (auc(&scores, &test.labels).unwrap(), data.best_auc().unwrap());
    assert!((0.55..0.65).contains(&linear) && (0.84..0.88).contains(&best), "{linear} {best}");
}

#[test]
fn the_seed_reorders_the_demos_rows_and_changes_none() {
    let data = Dataset::open(&Source::Demo).unwrap();
    let [mut first, mut second] = [0, 1].map(|seed| -> Vec<(Vec<u64>, bool)> {
        let rows = data.train_batches(ALONE, 1, seed, 0).map(Result::unwrap);
        rows.map(|row| (row.ids, row.labels == [1.0])).collect()
    });
    assert!(first != second);
    first.sort_unstable();
    second.sort_unstable();
    assert!(first == second);
}
