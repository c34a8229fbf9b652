//! What a model's results must not depend on, and batches at the edges.

mod support;

use std::sync::{Barrier, Mutex};

use rowferry_ctr::model::{Kind, Norm};
use rowferry_kernels::{Executor, at_each_simd_level, simd_level};
use support::{Case, ODD, Outcome, Shape};

const SHAPES: [Shape; 7] = [
    ODD,
    Shape { norm: Norm::Batch, dropout: 0.2, ..ODD },
    Shape { norm: Norm::Layer, dropout: 0.2, ..ODD },
    Shape { kind: Kind::DcnV2, dim: 5, ..ODD },
    Shape { multi_fields: 0, dim: 16, hidden: &[300, 70], ..ODD },
    Shape { kind: Kind::Fm, ..ODD },
    Shape { kind: Kind::Lr, ..ODD },
];

fn assert_same_bits(actual: &Outcome, expected: &Outcome, shape: &Shape) {
    for ((name, actual), (_, expected)) in actual.parts().into_iter().zip(expected.parts()) {
        assert!(expected.iter().all(|value| value.is_finite()), "{name} of {shape:?}");
        let same = actual.iter().map(|x| x.to_bits()).eq(expected.iter().map(|x| x.to_bits()));
        assert!(same, "{name} of {shape:?} changed");
    }
}

#[test]
fn the_thread_count_changes_no_bit() {
    for shape in SHAPES {
        let case = shape.case(1);
        let [one, two, three] = [1, 2, 3].map(|threads| {
            Executor::new(threads).unwrap().install(|| case.step(&mut shape.model()))
        });
        assert_same_bits(&two, &one, &shape);
        assert_same_bits(&three, &one, &shape);
    }
}

#[test]
fn the_simd_level_changes_no_bit_except_in_the_baselines_products() {
    let executor = Executor::new(2).unwrap();
    for shape in SHAPES {
        let case = shape.case(6);
        let widest = case.step(&mut shape.model());
        executor.install(|| {
            at_each_simd_level(|| {
                if !shape.kind.has_perceptron() || simd_level() != "baseline" {
                    assert_same_bits(&case.step(&mut shape.model()), &widest, &shape);
                }
            })
        });
    }
}

#[test]
fn the_order_of_rows_changes_no_bit() {
    for shape in SHAPES {
        let case = shape.case(2);
        let width = case.row_width;
        let mut order: Vec<u32> = (0..(case.rows.len() / width) as u32).collect();
        order.sort_by_key(|row| row.wrapping_mul(0x9e37_79b9));
        let reorder = |values: &[f32]| -> Vec<f32> {
            order
                .iter()
                .flat_map(|&row| &values[row as usize * width..][..width])
                .copied()
                .collect()
        };
        let position = |row: &u32| order.iter().position(|other| other == row).unwrap() as u32;
        let index = case.index.iter().map(position).collect();
        let shuffled = Case { rows: reorder(&case.rows), index, ..case.clone() };

        let mut expected = case.step(&mut shape.model());
        expected.row_gradients = reorder(&expected.row_gradients);
        assert_same_bits(&shuffled.step(&mut shape.model()), &expected, &shape);
    }
}

#[test]
fn earlier_batches_change_no_bit() {
    for shape in SHAPES {
        let mut reused = shape.model();
        // The sizes move fields in and out of the first layer's groups.
        for (examples, seed) in [300, 20, 700, 0, 3, 256].into_iter().zip(0..) {
            let case = Shape { examples, ..shape }.case(seed);
            assert_same_bits(&case.step(&mut reused), &case.step(&mut shape.model()), &shape);
        }
    }
}

#[test]
fn an_empty_batch_has_no_loss_and_zero_gradients() {
    for shape in SHAPES {
        let outcome = Shape { examples: 0, ..shape }.case(3).step(&mut shape.model());
        assert!(outcome.logits.is_empty());
        assert_eq!(outcome.loss, 0.0);
        let of_weights = outcome.layer_gradients.len() - usize::from(shape.norm == Norm::Batch);
        let gradients = outcome.layer_gradients[..of_weights].concat();
        assert!(gradients.iter().all(|&value| value == 0.0), "{shape:?}");
    }
}

#[test]
fn a_nan_in_any_layer_or_row_reaches_the_loss() {
    for shape in SHAPES {
        let clean = shape.case(4);
        for layer in 0..clean.layers.len() - usize::from(shape.norm == Norm::Batch) {
            let mut case = clean.clone();
            case.layers[layer][0] = f32::NAN;
            assert!(case.step(&mut shape.model()).loss.is_nan(), "layer {layer} of {shape:?}");
        }
        for column in [0, clean.row_width - 1] {
            let mut case = clean.clone();
            case.rows[clean.index[1] as usize * clean.row_width + column] = f32::NAN;
            assert!(case.step(&mut shape.model()).loss.is_nan(), "column {column} of {shape:?}");
        }
    }
}

#[test]
fn the_weighted_mean_over_uneven_workers_is_the_gradient_of_the_joined_batch() {
    for shape in SHAPES.map(|shape| Shape { multi_fields: 0, ..shape }) {
        let whole = shape.case(5);
        let fields = shape.cardinalities.len();
        let flat =
            |outcome: Outcome| [outcome.layer_gradients.concat(), outcome.row_gradients].concat();
        let joined = flat(whole.step(&mut shape.model()));
        // The third has one example with no weight, and the last has none.
        let parts = [0..400, 400..610, 610..611, 611..613, 613..613];
        let barrier = Barrier::new(parts.len());
        let posted = Mutex::new(vec![Vec::new(); parts.len()]);
        let residue = Mutex::new(joined.clone());
        let work = |rank: usize, examples: std::ops::Range<usize>| {
            let allreduce = |values: &mut [f64]| {
                posted.lock().unwrap()[rank] = values.to_vec();
                barrier.wait();
                for (at, value) in values.iter_mut().enumerate() {
                    *value = posted.lock().unwrap().iter().map(|of_rank| of_rank[at]).sum();
                }
                barrier.wait();
            };
            let part = Case {
                index: whole.index[examples.start * fields..examples.end * fields].to_vec(),
                labels: whole.labels[examples.clone()].to_vec(),
                weights: whole.weights[examples.clone()].to_vec(),
                first_place: examples.start as u64,
                ..whole.clone()
            };
            let share = part.weights.iter().sum::<f32>() / whole.weights.iter().sum::<f32>();
            let step = || part.step_among(&mut shape.model(), &allreduce);
            let gradient = flat(Executor::new(1).unwrap().install(step));
            for (residue, part) in residue.lock().unwrap().iter_mut().zip(gradient) {
                *residue -= share * part;
            }
        };
        std::thread::scope(|scope| {
            for (rank, examples) in parts.iter().cloned().enumerate() {
                scope.spawn(move || work(rank, examples));
            }
        });
        // The running moments would drown the rest.
        let is_small = |pair: &(&f32, &f32)| pair.0.abs() < 1.0;
        let residue = residue.into_inner().unwrap();
        let (joined, residue): (Vec<f32>, Vec<f32>) =
            joined.iter().zip(&residue).filter(is_small).unzip();
        let norm = |values: &[f32]| values.iter().map(|x| x * x).sum::<f32>().sqrt();
        assert!(
            norm(&residue) < 1e-5 * norm(&joined),
            "{shape:?}: {}",
            norm(&residue) / norm(&joined)
        );
    }
}
