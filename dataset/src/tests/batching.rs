use std::collections::HashMap;

use proptest::prelude::*;

use super::*;

/// The row numbers in each batch of a [`numbered`] table of up to `rows` rows.
fn row_numbers(batches: Batches, rows: u64) -> Vec<Vec<u64>> {
    let field = Field::new("row", FieldKind::Whole);
    let row_of: HashMap<u64, u64> =
        (0..rows).map(|row| (field.id(row.to_string().as_bytes()), row)).collect();
    batches.map(|batch| batch.unwrap().ids.iter().map(|id| row_of[id]).collect()).collect()
}

/// Each example's label, single ids and bags.
fn examples(data: &Dataset, batch: &Batch) -> Vec<(f32, Vec<u64>, Vec<Vec<u64>>)> {
    let (singles, members) =
        batch.ids.split_at(batch.labels.len() * data.columns().single_fields());
    assert_eq!(batch.bag_offsets.len(), batch.labels.len() * data.columns().list_fields() + 1);
    assert_eq!(batch.bag_offsets.last(), Some(&members.len()));
    let mut bags = batch.bag_offsets.windows(2).map(|bag| members[bag[0]..bag[1]].to_vec());
    let rows = batch.labels.iter().zip(singles.chunks(data.columns().single_fields()));
    rows.map(|(&label, ids)| {
        (label, ids.to_vec(), bags.by_ref().take(data.columns().list_fields()).collect())
    })
    .collect()
}

fn assert_workers_partition<'a>(
    data: &Dataset,
    world_size: usize,
    pass: impl Fn(Worker) -> Batches<'a>,
) {
    let mut workers: Vec<Batches> =
        (0..world_size).map(|rank| pass(Worker { rank, world_size })).collect();
    for whole in pass(Worker::ALONE) {
        let whole = examples(data, &whole.unwrap());
        let parts: Vec<_> = workers
            .iter_mut()
            .map(|worker| examples(data, &worker.next().unwrap().unwrap()))
            .collect();
        assert_eq!(parts.concat(), whole);
        assert!(parts.iter().all(|part| part.len().abs_diff(parts[0].len()) <= 1));
        assert!(parts.iter().all(|part| part.len() <= whole.len().div_ceil(world_size)));
    }
    assert!(workers.iter_mut().all(|worker| worker.next().is_none()));
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn workers_partition_the_same_global_batches(rows in 1..120usize, batch in 1..40usize, seed: u64) {
        let lines = (0..rows).map(|row| format!("{},{}t,{row},{},{row}|u\n", row % 2, "t|".repeat(row % 4), row / 3));
        let text = "click,tags,a,b,more\n".to_owned() + &lines.collect::<String>();
        let log = Log::new(text).flag("--multi", "tags,more");
        let data = log.open();
        prop_assert_eq!(data.train_batches(Worker::ALONE, batch, Order::Shuffle, seed, 0).count(), (rows - rows / 10).div_ceil(batch));
        for world_size in 1..=5 {
            assert_workers_partition(&data, world_size, |worker| data.train_batches(worker, batch, Order::Shuffle, seed, 3));
            assert_workers_partition(&data, world_size, |worker| data.test_batches(worker, batch));
        }
    }
}

#[test]
fn a_short_last_batch_leaves_workers_an_empty_batch() {
    let log = Log::new(numbered(0..7));
    let data = log.open();
    let sizes = |rank| -> Vec<usize> {
        let batches = data.train_batches(Worker { rank, world_size: 3 }, 6, Order::Shuffle, 0, 0);
        batches.map(|batch| batch.unwrap().labels.len()).collect()
    };
    assert_eq!([sizes(0), sizes(1), sizes(2)], [[2, 0], [2, 0], [2, 1]]);
}

#[test]
fn the_last_tenth_of_all_files_is_held_out_in_order() {
    let log = Log::new(numbered(0..10)).and(numbered(10..37)).and(numbered(37..39));
    let data = log.open();
    assert_eq!((data.train_rows(), data.test_rows()), (36, 3));
    assert_eq!(row_numbers(data.test_batches(Worker::ALONE, 2), 39), [vec![36, 37], vec![38]]);
    assert_eq!(data.true_test_logits(), None);
}

#[test]
fn a_test_file_leaves_all_other_rows_for_training() {
    let log = Log::new(numbered(0..20)).tested_on(numbered(20..23));
    let data = log.open();
    assert_eq!((data.train_rows(), data.test_rows()), (20, 3));
    assert_eq!(row_numbers(data.test_batches(Worker::ALONE, 5), 23), [[20, 21, 22]]);
}

/// The expected rows come from a Python program that follows `docs/data.md`.
#[test]
fn the_shuffle_of_a_small_set_is_the_documented_one() {
    let log = Log::new(numbered(0..11));
    let data = log.open();
    let order = |seed, epoch| {
        row_numbers(data.train_batches(Worker::ALONE, 4, Order::Shuffle, seed, epoch), 11)
    };
    assert_eq!(order(7, 2), [vec![3, 9, 1, 6], vec![7, 5, 0, 4], vec![8, 2]]);
    assert_ne!(order(7, 2), order(7, 3));
    assert_ne!(order(7, 2), order(8, 2));
}

/// The expected rows come from Python programs that follow `docs/data.md`.
#[test]
fn both_orders_of_a_large_set_are_the_documented_ones_from_any_step() {
    const ROWS: u64 = 200_001;
    let log = Log::new(numbered(0..ROWS)).tested_on(numbered(0..9000));
    let data = log.open();
    assert_workers_partition(&data, 3, |worker| data.test_batches(worker, 999));
    for (order, from, expected) in [
        (Order::File, 99_999, [93208, 26141, 157574, 155535, 160731, 175418]),
        (Order::Shuffle, 99_897, [189405, 122996, 124311, 197827, 168634, 191684]),
    ] {
        let pass = |worker| data.train_batches(worker, 999, order, 7, 2);
        let batches = row_numbers(pass(Worker::ALONE), ROWS);
        let mut rows = batches.concat();
        assert_eq!(rows[from..from + 6], expected);
        rows.sort_unstable();
        assert!(rows.into_iter().eq(0..ROWS));
        assert_workers_partition(&data, 3, pass);
        for step in [100, 150] {
            let later = row_numbers(pass(Worker::ALONE).starting_at(step), ROWS);
            assert_eq!(later, batches[step as usize..]);
        }
    }
}

#[test]
fn every_batch_of_a_sorted_file_is_a_fair_sample_whatever_its_size() {
    const ROWS: u64 = 270_031;
    let lines = (0..ROWS).map(|row| format!("{},{}|a\n", u8::from(row < ROWS / 4), row % 5));
    let log = Log::new("click,tags\n".to_owned() + &lines.collect::<String>())
        .tested_on("click,tags\n1,a");
    let data = log.open();
    for batch in [1000, 200_000, 300_000] {
        let mut clicks = 0.0;
        for found in data.train_batches(Worker::ALONE, batch, Order::Shuffle, 1, 0) {
            let labels = found.unwrap().labels;
            let sum: f32 = labels.iter().sum();
            assert!(
                labels.len() < 1000 || (0.19..0.31).contains(&(sum / labels.len() as f32)),
                "{sum}"
            );
            clicks += sum;
        }
        assert_eq!(clicks, (ROWS / 4) as f32);
    }
}
