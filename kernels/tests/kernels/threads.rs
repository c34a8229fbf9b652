use rowferry_kernels::{
    Bagging, Distribution, Executor, Pooling, adagrad, adam, initial_rows, sgd,
};

use crate::inputs::Inputs;
use crate::optimizers::ADAM;

/// Runs every kernel that uses threads, on enough work to be shared among them unevenly.
fn outputs(threads: usize) -> Vec<Vec<f32>> {
    const ROWS: usize = 20_011;
    const WIDTH: usize = 17;

    let mut inputs = Inputs::new(0);
    let ids: Vec<u64> = (0..ROWS).map(|_| inputs.bits()).collect();
    let index: Vec<u32> = (0..2 * ROWS).map(|_| inputs.below(ROWS) as u32).collect();
    let offsets: Vec<usize> = (0..=ROWS).map(|bag| 2 * bag - bag % 3 % 2).collect();
    let [mut table, mut gathered, mut pooled, mut first, mut second] =
        [0; 5].map(|_| vec![0.0; ROWS * WIDTH]);
    let executor = Executor::new(threads).unwrap();
    let bags = Bagging { offsets: &offsets, weights: None, pooling: Pooling::Mean };
    initial_rows(Distribution::Normal { mean: 0.0, std: 1.0 }, 1, &ids, WIDTH, &mut table);
    executor.expand_into(&table, WIDTH, &index[..ROWS], (&mut gathered, WIDTH));
    executor.pool(&[&table], WIDTH, &index[..offsets[ROWS]], bags, (&mut pooled, WIDTH));
    sgd(&executor, &mut table, &gathered, 0.1);
    adagrad(&executor, &mut table, &mut second, &pooled, 0.1, 1e-10);
    adam(&executor, ADAM, 1, &mut table, &mut first, &mut second, &gathered);
    vec![table, gathered, pooled, first, second]
}

#[test]
fn the_thread_count_changes_no_bit() {
    let alone = outputs(1);
    for threads in [2, 3] {
        for (found, expected) in outputs(threads).iter().zip(&alone) {
            Inputs::new(0).assert_same(found, expected);
        }
    }
}
