//! A table that spills gives the bits of one in memory, whatever happens to it in which order.

use std::path::Path;
use std::sync::Arc;

use rowferry_kernels::{Adjustment, Distribution, Executor, dedupe, mix64};
use rowferry_table::{
    MemoryCap, Optimizer, PARTITIONS, Resources, Rule, Source, Spec, Table, WhenFull,
};
use tempfile::TempDir;

const IDS: u64 = 3000;
const CAP: u64 = 400_000;
const RULES: [Rule; 8] = [
    Rule::Sgd,
    Rule::Adagrad,
    Rule::RowwiseAdagrad,
    Rule::SparseAdam,
    Rule::Ftrl,
    Rule::DecayingSgd,
    Rule::Momentum,
    Rule::Adam,
];

fn spec(rule: Rule, width: usize) -> Spec {
    Spec::new("w", width, rule, Distribution::Uniform { low: -1.0, high: 1.0 })
}

fn server(cap: Option<u64>, dir: &Path) -> Resources {
    let cap = cap.map(|bytes| MemoryCap { bytes, when_full: WhenFull::Spill });
    Resources::of_server(cap, Some(dir.to_owned()), Arc::new(Executor::new(2).unwrap()))
}

/// Low ids come more often.
fn batch(seed: u64) -> Vec<u64> {
    let draw = |at| mix64(seed << 20 | at) % (1 + mix64(!seed ^ at) % IDS);
    dedupe(&Vec::from_iter((0..mix64(seed) % 700).map(draw))).0
}

fn values(ids: &[u64], width: usize, seed: u64) -> Vec<f32> {
    (0..(ids.len() * width) as u64).map(|at| (mix64(seed ^ at) % 9) as f32 / 8.0 - 0.5).collect()
}

fn step(table: &mut Table, ids: &[u64], seed: u64, adjustment: Adjustment) {
    let Spec { rule, width, .. } = *table.spec();
    let weight_decay = if rule.moves_idle_rows() { 0.01 } else { 0.0 };
    let optimizer = Optimizer {
        rule,
        lr: 0.1,
        eps: 1e-8,
        beta1: 0.9,
        beta2: 0.99,
        momentum: 0.9,
        weight_decay,
        is_decoupled: true,
        ..Optimizer::default()
    };
    table.prepare([ids].into_iter()).unwrap();
    let gradients = values(ids, width, seed);
    table.update_adjusted(&optimizer, adjustment, [(ids, &gradients[..])].into_iter()).unwrap();
}

fn contents(table: &Table) -> (Vec<bool>, Vec<f32>, Vec<f32>) {
    let ids = Vec::from_iter(0..IDS);
    (table.contains(&ids), table.read(&ids).unwrap(), table.read_state(&ids).unwrap())
}

fn reload(table: &mut Table, folder: &Path) {
    let executor = Executor::new(2).unwrap();
    let path = folder.join("rows");
    let file = table.save(&path, 0, 1, false, &executor).unwrap();
    let sources = Source::open_all(folder, &[file], table.spec(), &(0..PARTITIONS)).unwrap();
    let steps = table.steps();
    table.empty();
    table.load(&[sources], steps, &executor).unwrap();
    std::fs::remove_file(path).unwrap();
}

#[test]
fn any_mix_of_steps_edits_and_loads_gives_the_bits_of_a_table_in_memory() {
    let dir = TempDir::new().unwrap();
    for (case, rule) in (0u64..).zip(RULES) {
        let width = [64, 129, 77][case as usize % 3];
        let spec = match case % 3 {
            0 => Spec { height: Some(IDS), ..spec(rule, width) },
            1 => Spec { min_count: 2, max_age: Some(40), ..spec(rule, width) },
            _ => spec(rule, width),
        };
        let table = |cap| Table::new(spec.clone(), 0..PARTITIONS, server(cap, dir.path()));
        let mut tables = [table(None), table(Some(CAP))];
        std::thread::scope(|threads| {
            for seed in case << 10..(case << 10) + 120 {
                let ids = batch(seed);
                // It races with all that follows.
                let ahead = tables[1].look_ahead(&batch(seed + 1)).unwrap();
                threads.spawn(|| ahead.run());
                assert!(tables[0].read(&ids).unwrap() == tables[1].read(&ids).unwrap(), "{seed}");
                for table in &mut tables {
                    match mix64(!seed) % 30 {
                        0 => table.set(&ids, &values(&ids, width, seed)).unwrap(),
                        1 => table.set_weights(&ids, &values(&ids, width, seed)).unwrap(),
                        2 => table.delete(&ids),
                        3 if seed % 1024 < 60 => reload(table, dir.path()),
                        4 => {
                            step(table, &ids, seed, Adjustment { l2: 0.1, ..Adjustment::default() })
                        }
                        _ => step(table, &ids, seed, Adjustment::default()),
                    }
                }
            }
        });
        assert!(contents(&tables[0]) == contents(&tables[1]), "{rule:?}");
        let usage = tables[1].disk_usage().unwrap();
        assert!(usage.misses > 0 && usage.written_bytes > usage.file_bytes, "{usage:?}");
        assert!(usage.file_bytes <= IDS * 4 * spec.stride() as u64 * 13 / 5, "{usage:?}");
    }
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn tables_share_a_cap_and_an_idle_one_gives_up_its_excess() {
    let dir = TempDir::new().unwrap();
    let resources = server(Some(4 * CAP), dir.path());
    let mut tables =
        [64, 64, 1].map(|it| Table::new(spec(Rule::Adagrad, it), 0..PARTITIONS, resources.clone()));
    for table in &mut tables {
        for first in (0..IDS).step_by(100) {
            step(table, &Vec::from_iter(first..first + 100), first, Adjustment::default());
        }
    }
    let used = || tables.iter().map(|it| it.disk_usage().unwrap().memory_bytes).sum::<u64>();
    let start = std::time::Instant::now();
    while used() > 4 * CAP + CAP / 10 {
        assert!(start.elapsed().as_secs() < 20, "{}", used());
    }
    assert_eq!(tables[2].disk_usage().unwrap().file_bytes, 0);
}

#[test]
fn a_disk_that_fails_refuses_the_step_and_changes_no_row() {
    let dir = TempDir::new().unwrap();
    let gone = dir.path().join("gone");
    let table = |cap| Table::new(spec(Rule::Adagrad, 64), 0..PARTITIONS, server(cap, &gone));
    let mut tables = [table(None), table(Some(CAP))];
    let mut batches = (0..IDS).step_by(50).map(|first| Vec::from_iter(first..first + 50));
    let refusal = loop {
        let ids = batches.next().unwrap();
        if let Err(refusal) = tables[1].prepare([&ids[..]].into_iter()) {
            break refusal.to_string();
        }
        tables.iter_mut().for_each(|table| step(table, &ids, 1, Adjustment::default()));
    };
    assert!(refusal.contains("cannot write the spill file in") && refusal.contains("gone"));
    assert!(contents(&tables[0]) == contents(&tables[1]));

    std::fs::create_dir(&gone).unwrap();
    for ids in batches {
        tables.iter_mut().for_each(|table| step(table, &ids, 1, Adjustment::default()));
    }
    assert!(contents(&tables[0]) == contents(&tables[1]));
}
