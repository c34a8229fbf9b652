use std::collections::HashMap;

use super::*;

/// The fraction of pairs of a positive and a negative that are in order. A tie counts half.
fn auc(scores: &[f32], labels: &[f32]) -> f64 {
    let class =
        |wanted| scores.iter().zip(labels).filter(move |row| *row.1 == wanted).map(|row| *row.0);
    let mut negatives: Vec<f32> = class(0.0).collect();
    negatives.sort_by(f32::total_cmp);
    let half_pairs = |score| {
        negatives.partition_point(|&x| x < score) + negatives.partition_point(|&x| x <= score)
    };
    class(1.0).map(half_pairs).sum::<usize>() as f64
        / (2 * negatives.len() * class(1.0).count()) as f64
}

#[test]
fn single_ids_explain_little_of_the_demos_signal() {
    let data = Dataset::open(&Source::Demo, &Alone).unwrap();
    assert_eq!((data.train_rows(), data.test_rows(), data.fields().len()), (180_000, 20_000, 6));
    let train =
        data.train_batches(Worker::ALONE, 180_000, Order::Shuffle, 0, 0).next().unwrap().unwrap();
    let mut seen: HashMap<u64, (f32, f32)> = HashMap::new();
    for (ids, label) in train.ids.chunks(6).zip(&train.labels) {
        for &id in ids {
            let (clicks, rows) = seen.entry(id).or_default();
            *clicks += label;
            *rows += 1.0;
        }
    }
    let test = data.test_batches(Worker::ALONE, 20_000).next().unwrap().unwrap();
    let click_rate = |id: &u64| seen[id].0 / seen[id].1;
    let scores: Vec<f32> = test.ids.chunks(6).map(|ids| ids.iter().map(click_rate).sum()).collect();
    let linear = auc(&scores, &test.labels);
    let (logits, labels) = data.true_test_logits().unwrap();
    let best = auc(&logits, &labels);
    assert!((0.55..0.65).contains(&linear) && (0.84..0.88).contains(&best), "{linear} {best}");
}

#[test]
fn the_seed_reorders_the_demos_rows_and_changes_none() {
    let data = Dataset::open(&Source::Demo, &Alone).unwrap();
    let [mut first, mut second] = [0, 1].map(|seed| -> Vec<(Vec<u64>, bool)> {
        let rows =
            data.train_batches(Worker::ALONE, 1, Order::Shuffle, seed, 0).map(Result::unwrap);
        rows.map(|row| (row.ids, row.labels == [1.0])).collect()
    });
    assert!(first != second);
    first.sort_unstable();
    second.sort_unstable();
    assert!(first == second);
}
