use rowferry_kernels::{
    ABSENT, Bagging, Executor, Pooling, gather, pool_backward, scatter, scatter_add,
};

use crate::inputs::{Inputs, assert_close, at_each_level};

const TABLE_ROWS: usize = 9;

fn index_with_gaps(inputs: &mut Inputs) -> Vec<u32> {
    let row = |row| if row == TABLE_ROWS { ABSENT } else { row as u32 };
    (0..inputs.below(40)).map(|_| row(inputs.below(TABLE_ROWS + 1))).collect()
}

#[test]
fn gather_matches_its_twin() {
    at_each_level(300, |inputs| {
        let width = inputs.width();
        let index = index_with_gaps(inputs);
        let stride = width + inputs.below(20);
        // The last row has no padding after it.
        let source = inputs.floats((TABLE_ROWS - 1) * stride + width);
        let mut out = inputs.floats(index.len() * width);
        let mut expected = out.to_vec();
        for (at, &row) in index.iter().enumerate().filter(|&(_, &row)| row != ABSENT) {
            for column in 0..width {
                expected[at * width + column] = source[row as usize * stride + column];
            }
        }
        gather(&source, stride, width, &index, &mut out);
        inputs.assert_same(&out, &expected);
    });
}

#[test]
fn scatter_matches_its_twin() {
    at_each_level(300, |inputs| {
        let width = inputs.width();
        let stride = width + inputs.below(20);
        let index: Vec<_> =
            (0..inputs.below(40)).map(|_| inputs.below(TABLE_ROWS) as u32).collect();
        let values = inputs.floats(index.len() * width);
        let mut out = inputs.floats((TABLE_ROWS - 1) * stride + width);
        let mut expected = out.to_vec();
        for (at, &row) in index.iter().enumerate() {
            for column in 0..width {
                expected[row as usize * stride + column] = values[at * width + column];
            }
        }
        scatter(&values, width, &index, stride, &mut out);
        inputs.assert_same(&out, &expected);
    });
}

#[test]
fn scatter_add_matches_its_twin() {
    at_each_level(300, |inputs| {
        let width = inputs.width();
        let index = index_with_gaps(inputs);
        let factor = inputs.float();
        let values = inputs.floats(index.len() * width);
        let mut out = inputs.floats(TABLE_ROWS * width);
        let mut expected = out.to_vec();
        for (at, &row) in index.iter().enumerate().filter(|&(_, &row)| row != ABSENT) {
            for column in 0..width {
                expected[row as usize * width + column] += factor * values[at * width + column];
            }
        }
        scatter_add(&values, width, &index, factor, &mut out);
        inputs.assert_same(&out, &expected);
    });
}

#[test]
fn pooling_and_its_gradient_match_their_twins() {
    at_each_level(300, |inputs| {
        let width = inputs.width();
        let bags = inputs.below(12);
        let mut offsets = vec![0];
        for bag in 0..bags {
            offsets.push(offsets[bag] + inputs.below(6));
        }
        let index: Vec<_> = (0..offsets[bags]).map(|_| inputs.below(TABLE_ROWS) as u32).collect();
        let weights = inputs.floats(index.len());
        let weights = inputs.pick(&[None, Some(&weights[..])]);
        let pooling = inputs.pick(&[Pooling::Sum, Pooling::Mean]);
        let rows = inputs.floats(TABLE_ROWS * width);
        let bag_gradients = inputs.floats(bags * width);
        let mut out = inputs.floats(bags * width);
        let mut gradients = inputs.floats(rows.len());

        let mut expected_out = Vec::new();
        let mut expected_gradients = gradients.to_vec();
        for bag in 0..bags {
            let entries = offsets[bag]..offsets[bag + 1];
            let divisor = if pooling == Pooling::Mean { entries.len().max(1) as f32 } else { 1.0 };
            for column in 0..width {
                let mut sum = 0.0;
                for entry in entries.clone() {
                    let weight = weights.map_or(1.0, |weights| weights[entry]);
                    let cell = index[entry] as usize * width + column;
                    sum += weight * rows[cell];
                    expected_gradients[cell] +=
                        weight / divisor * bag_gradients[bag * width + column];
                }
                expected_out.push(sum / divisor);
            }
        }

        let bags = Bagging { offsets: &offsets, weights, pooling };
        let (first, second) = rows.split_at(inputs.below(TABLE_ROWS) * width);
        Executor::serial().pool(&[first, second], width, &index, bags, (&mut out, width));
        inputs.assert_same(&out, &expected_out);
        pool_backward(&bag_gradients, width, &index, bags, &mut gradients);
        inputs.assert_same(&gradients, &expected_gradients);
    });
}

#[test]
fn a_merge_sums_each_rows_terms_in_chunks_of_128() {
    at_each_level(60, |inputs| {
        let width = inputs.width();
        let stride = width + inputs.pick(&[0, 5]);
        let mut index: Vec<u32> = (0..TABLE_ROWS as u32).collect();
        let more = inputs.pick(&[0, 127, 128, 129, 700]);
        let hot = inputs.pick(&[1, 3]);
        index.extend((0..more).map(|_| inputs.below(hot) as u32));
        let offsets: Vec<usize> = (0..=index.len()).collect();
        // Among so many terms, special values would leave nothing but NaN.
        let weights = inputs.unaligned(index.len(), Inputs::ordinary);
        let bags = Bagging { offsets: &offsets, weights: Some(&weights), pooling: Pooling::Sum };
        let bags = inputs.pick(&[None, Some(bags)]);
        let gradient = inputs.unaligned((index.len() - 1) * stride + width, Inputs::ordinary);

        let mut expected = Vec::new();
        for row in 0..TABLE_ROWS as u32 {
            let entries: Vec<usize> = (0..index.len()).filter(|&at| index[at] == row).collect();
            for column in 0..width {
                let term =
                    |at: usize| bags.map_or(1.0, |_| weights[at]) * gradient[at * stride + column];
                let sum = |chunk: &[usize]| chunk.iter().fold(0.0, |sum, &at| sum + term(at));
                expected.push(entries.chunks(128).fold(0.0, |total, chunk| total + sum(chunk)));
            }
        }
        let merged = Executor::serial().merge((&gradient, stride), width, &index, bags, TABLE_ROWS);
        inputs.assert_same(&merged, &expected);
    });
}

/// The expected values are from `torch.nn.functional.embedding_bag` 2.16.
#[test]
fn pooling_agrees_with_torch() {
    let check = |pooling, weights, pooled: [f32; 6], gradients: [f32; 6]| {
        let index = [0, 2, 2, 1];
        let offsets = [0, 3, 3, 4];
        let mut out = [f32::NAN; 6];
        let bags = Bagging { offsets: &offsets, weights, pooling };
        Executor::serial().pool(
            &[&[1.0, 2.0, 3.0, 5.0, 8.0, 13.0]],
            2,
            &index,
            bags,
            (&mut out, 2),
        );
        assert_close(&out, &pooled);
        let upstream = [3.0, 6.0, 7.0, 7.0, 1.0, -1.0];
        let mut out = [0.0; 6];
        pool_backward(&upstream, 2, &index, bags, &mut out);
        assert_close(&out, &gradients);
    };
    check(
        Pooling::Mean,
        None,
        [5.666667, 9.333333, 0.0, 0.0, 3.0, 5.0],
        [1.0, 2.0, 1.0, -1.0, 2.0, 4.0],
    );
    let weights = Some(&[0.5, 2.0, -1.0, 3.0][..]);
    check(Pooling::Sum, weights, [8.5, 14.0, 0.0, 0.0, 9.0, 15.0], [1.5, 3.0, 3.0, -3.0, 3.0, 6.0]);
}
