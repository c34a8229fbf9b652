//! Moving a table one partition at a time.

use std::ops::Range;
use std::sync::Arc;

use rowferry_kernels::{Distribution, Executor, dedupe, mix64};
use rowferry_table::{
    Optimizer, PARTITIONS, Resources, Rule, Spec, Table, partition_of, partitions_of,
};

const IDS: u64 = 3000;
const WIDTH: usize = 3;
static SERIAL: Executor = Executor::serial();

fn adam() -> Spec {
    Spec::new("w", WIDTH, Rule::SparseAdam, Distribution::Uniform { low: -1.0, high: 1.0 })
}

fn empty(spec: &Spec, partitions: Range<usize>) -> Table {
    Table::new(spec.clone(), partitions, Resources::new(Arc::new(Executor::serial())))
}

/// Takes these steps, with the ids of each that are in `partitions`.
fn train(table: &mut Table, partitions: Range<usize>, steps: Range<u64>) {
    let optimizer = Optimizer {
        rule: Rule::SparseAdam,
        lr: 0.1,
        eps: 1e-8,
        beta1: 0.9,
        beta2: 0.99,
        ..Optimizer::default()
    };
    for step in steps {
        let (mut ids, _) =
            dedupe(&Vec::from_iter((0..1200).map(|at| mix64(step << 32 | at) % IDS)));
        ids.retain(|&id| partitions.contains(&partition_of(id)));
        let gradients =
            Vec::from_iter(ids.iter().flat_map(|id| [((id + step) % 7) as f32 - 3.0; WIDTH]));
        table.update(&optimizer, std::iter::once((&ids[..], &gradients[..]))).unwrap();
    }
}

/// The number of rows, and their digest.
fn summary(spec: &Spec, tables: &[&Table]) -> (usize, u128) {
    let mut sum = (0, 0u128);
    for table in tables {
        let (ids, weights, next) = table.scan(0).unwrap();
        assert_eq!(next, 0);
        sum = (sum.0 + ids.len(), sum.1.wrapping_add(spec.digest(&ids, &weights)));
    }
    sum
}

#[test]
fn partitions_that_move_one_at_a_time_keep_their_digest_and_their_later_updates() {
    let direct = Spec { height: Some(IDS), ..adam() };
    let limited = Spec { min_count: 2, max_age: Some(3), ..adam() };
    for spec in [direct, limited] {
        let folder = tempfile::tempdir().unwrap();
        let [mut unmoved, mut giver] = [(); 2].map(|()| empty(&spec, 0..PARTITIONS));
        train(&mut unmoved, 0..PARTITIONS, 0..6);
        train(&mut giver, 0..PARTITIONS, 0..6);
        let before = summary(&spec, &[&unmoved]);

        let moved = partitions_of(7, 8);
        let mut taker = empty(&spec, moved.clone());
        for partition in moved.clone() {
            let path = folder.path().join(partition.to_string());
            let file = giver.export_partition(partition, &path, &SERIAL).unwrap();
            taker.import_partition(folder.path(), &file, &SERIAL).unwrap();
            giver.remove_partition(partition);
            assert_eq!(summary(&spec, &[&giver, &taker]), before);
        }
        assert!(taker.stored_rows() > 50);

        for step in 6..12 {
            train(&mut unmoved, 0..PARTITIONS, step..step + 1);
            train(&mut giver, 0..moved.start, step..step + 1);
            train(&mut taker, moved.clone(), step..step + 1);
            assert_eq!(
                summary(&spec, &[&giver, &taker]),
                summary(&spec, &[&unmoved]),
                "step {step}"
            );
        }
    }
}

#[test]
fn an_import_replaces_its_partition_or_is_refused_with_no_change() {
    let spec = adam();
    let folder = tempfile::tempdir().unwrap();
    let partition = partition_of(mix64(1) % IDS);
    let own = partition..partition + 1;
    let mut giver = empty(&spec, own.clone());
    train(&mut giver, own.clone(), 0..2);
    let path = folder.path().join("partition");
    let file = giver.export_partition(partition, &path, &SERIAL).unwrap();
    let refusal = |table: &mut Table| {
        let before = summary(&spec, &[table]);
        let error = table.import_partition(folder.path(), &file, &SERIAL).unwrap_err();
        assert_eq!(summary(&spec, &[table]), before);
        error.to_string()
    };
    let other = partition ^ 1;
    assert!(refusal(&mut empty(&spec, other..other + 1)).contains(&format!("and not {partition}")));

    let mut taker = empty(&spec, own.clone());
    train(&mut taker, own.clone(), 8..9);
    assert!(refusal(&mut taker).contains("at step 1, but partition is of step 2"));
    train(&mut taker, own, 9..10);
    let stray = (IDS..).find(|&id| partition_of(id) == partition).unwrap();
    taker.set(&[stray], &[1.0; WIDTH]).unwrap();

    let whole = std::fs::read(&path).unwrap();
    let mut altered = whole.clone();
    *altered.last_mut().unwrap() ^= 1;
    std::fs::write(&path, altered).unwrap();
    assert!(refusal(&mut taker).contains("its rows were altered"));

    std::fs::write(&path, whole).unwrap();
    taker.import_partition(folder.path(), &file, &SERIAL).unwrap();
    assert_eq!(summary(&spec, &[&taker]), summary(&spec, &[&giver]));
}
