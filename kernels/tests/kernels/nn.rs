use rowferry_kernels::nn::{self, Batch, FmBackward, RowGradients};

use crate::inputs::{Inputs, Unaligned, at_each_level};

const ROWS: usize = 5;
const POOLED_ROWS: usize = 2;

/// Half of the time, a length with a path of its own.
fn dim(inputs: &mut Inputs) -> usize {
    if inputs.below(2) == 0 { inputs.pick(&[16, 32, 64]) } else { 1 + inputs.below(70) }
}

fn numbers(inputs: &mut Inputs, len: usize, limit: usize) -> Vec<u32> {
    (0..len).map(|_| inputs.below(limit) as u32).collect()
}

/// Special values in one case of four only, since one of them spoils a whole sum.
fn terms(inputs: &mut Inputs, len: usize) -> Unaligned<f32> {
    if inputs.below(4) == 0 { inputs.floats(len) } else { inputs.unaligned(len, Inputs::ordinary) }
}

fn sum_by_halves(lanes: &[f32]) -> f32 {
    if lanes.len() < 2 {
        return lanes.first().copied().unwrap_or(0.0);
    }
    let (low, high) = lanes.split_at(lanes.len() / 2);
    sum_by_halves(&Vec::from_iter(low.iter().zip(high).map(|(low, high)| low + high)))
}

#[test]
fn relu_and_its_gradient_match_their_twins() {
    at_each_level(200, |inputs| {
        let len = inputs.below(200);
        let mut values = inputs.floats(len);
        let mut gradients = inputs.floats(len);
        let mut expected_values = values.to_vec();
        let mut expected_gradients = gradients.to_vec();
        for at in 0..len {
            if values[at] < 0.0 {
                expected_values[at] = 0.0;
            }
            if values[at] <= 0.0 {
                expected_gradients[at] = 0.0;
            }
        }
        nn::relu(&mut values);
        inputs.assert_same(&values, &expected_values);
        nn::relu_backward(&values, &mut gradients);
        inputs.assert_same(&gradients, &expected_gradients);
    });
}

#[test]
fn dot_rows_matches_its_twin() {
    at_each_level(200, |inputs| {
        let width = dim(inputs);
        let rows = terms(inputs, ROWS * width);
        let weights = terms(inputs, width);
        let bias = inputs.float();
        let mut expected = Vec::new();
        for row in rows.chunks(width) {
            let whole = width / 16 * 16;
            let mut lanes = [0.0; 16];
            for at in 0..whole {
                lanes[at % 16] += row[at] * weights[at];
            }
            let mut sum = sum_by_halves(&lanes);
            for at in whole..width {
                sum += row[at] * weights[at];
            }
            expected.push(bias + sum);
        }
        let mut out = inputs.floats(ROWS);
        nn::dot_rows(&rows, &weights, bias, &mut out);
        inputs.assert_same(&out, &expected);
    });
}

#[test]
fn filling_and_summing_rows_match_their_twins() {
    at_each_level(200, |inputs| {
        let width = dim(inputs);
        let count = inputs.below(12);
        let groups = numbers(inputs, count, ROWS);
        let mut rows = inputs.floats(count * width);
        let mut sum = inputs.floats(width);
        let mut group_sums = inputs.floats(ROWS * width);
        let mut expected_sum = sum.to_vec();
        let mut expected_group_sums = group_sums.to_vec();
        for (at, value) in rows.iter().enumerate() {
            expected_sum[at % width] += value;
            expected_group_sums[groups[at / width] as usize * width + at % width] += value;
        }
        nn::sum_rows(&rows, &mut sum);
        inputs.assert_same(&sum, &expected_sum);
        nn::add_to_groups(&rows, width, &groups, &mut group_sums);
        inputs.assert_same(&group_sums, &expected_group_sums);
        nn::fill_rows(&sum, &mut rows);
        inputs.assert_same(&rows, &sum.repeat(count));
    });
}

#[test]
fn sum_groups_matches_its_twin() {
    at_each_level(200, |inputs| {
        let width = dim(inputs);
        let count = inputs.below(12);
        let bias = inputs.floats(width);
        let fields: Vec<_> = (0..inputs.below(11))
            .map(|_| (numbers(inputs, count, ROWS), terms(inputs, ROWS * width)))
            .collect();
        let fields: Vec<_> = fields.iter().map(|(groups, rows)| (&groups[..], &rows[..])).collect();
        let mut expected = bias.repeat(count);
        for (at, sum) in expected.iter_mut().enumerate() {
            let values: Vec<f32> = fields
                .iter()
                .map(|(groups, rows)| rows[groups[at / width] as usize * width + at % width])
                .collect();
            let (fours, rest) = values.as_chunks();
            for [a, b, c, d] in fours {
                *sum += (a + b) + (c + d);
            }
            for value in rest {
                *sum += value;
            }
        }
        let mut out = inputs.floats(count * width);
        nn::sum_groups(&bias, &fields, &mut out);
        inputs.assert_same(&out, &expected);
    });
}

#[test]
fn average_bags_matches_its_twin() {
    at_each_level(200, |inputs| {
        let width = dim(inputs);
        let rows = inputs.floats(ROWS * width);
        // A tile's first bag need not be the batch's.
        let mut offsets = vec![inputs.below(3)];
        let bags = inputs.below(8);
        for bag in 0..bags {
            offsets.push(offsets[bag] + inputs.below(6));
        }
        let index = numbers(inputs, offsets[bags], ROWS);
        let mut expected = vec![0.0; bags * width];
        for (at, mean) in expected.iter_mut().enumerate() {
            let members = &index[offsets[at / width]..offsets[at / width + 1]];
            for &row in members {
                *mean += 1.0 / members.len() as f32 * rows[row as usize * width + at % width];
            }
        }
        let mut out = inputs.floats(bags * width);
        nn::average_bags(&rows, width, &index, &offsets, &mut out);
        inputs.assert_same(&out, &expected);
    });
}

/// What a [`Batch`] borrows, with the pooled rows after the others.
struct Examples {
    count: usize,
    fields: usize,
    dim: usize,
    index: Vec<u32>,
    rows: Unaligned<f32>,
}

impl Examples {
    fn draw(inputs: &mut Inputs, dim: usize) -> Self {
        let count = 1 + inputs.below(9);
        let fields = 1 + inputs.below(6);
        let index = numbers(inputs, count * fields, ROWS + POOLED_ROWS);
        Self { count, fields, dim, index, rows: terms(inputs, (ROWS + POOLED_ROWS) * (dim + 1)) }
    }

    fn batch(&self) -> Batch<'_> {
        let Self { count, fields, dim, ref index, .. } = *self;
        let (rows, pooled) = self.rows.split_at(ROWS * (dim + 1));
        Batch { examples: count, fields, single_fields: fields, dim, index, rows, pooled }
    }

    /// Where the row of one field of one example starts.
    fn start(&self, example: usize, field: usize) -> usize {
        self.index[example * self.fields + field] as usize * (self.dim + 1)
    }

    fn gradients<'a>(&self, values: &'a mut [f32]) -> RowGradients<'a> {
        let (rows, pooled) = values.split_at_mut(ROWS * (self.dim + 1));
        RowGradients { rows, pooled }
    }
}

#[test]
fn gathering_fields_matches_its_twin() {
    at_each_level(200, |inputs| {
        let dim = dim(inputs);
        let examples = Examples::draw(inputs, dim);
        let range = inputs.below(examples.count)..examples.count;
        let fields = Vec::from_iter((0..examples.fields).filter(|_| inputs.below(3) > 0));
        let mut expected = Vec::new();
        for example in range.clone() {
            for &field in &fields {
                expected.extend(&examples.rows[examples.start(example, field) + 1..][..dim]);
            }
        }
        let mut out = inputs.floats(expected.len());
        examples.batch().gather(range, &fields, &mut out);
        inputs.assert_same(&out, &expected);
    });
}

#[test]
fn the_fm_terms_match_their_twin() {
    at_each_level(300, |inputs| {
        let dim = if inputs.below(8) == 0 { 0 } else { dim(inputs) };
        let examples = Examples::draw(inputs, dim);
        let range = inputs.below(examples.count)..examples.count;
        let mut logits = terms(inputs, range.len());
        let mut expected_logits = logits.to_vec();
        let mut expected_sums = Vec::new();
        for (example, logit) in range.clone().zip(&mut expected_logits) {
            let mut linear = 0.0;
            let mut sums = vec![0.0; dim];
            let mut pairs = vec![0.0; dim];
            for field in 0..examples.fields {
                let row = &examples.rows[examples.start(example, field)..];
                linear += row[0];
                for at in 0..dim {
                    pairs[at] += sums[at] * row[1 + at];
                    sums[at] += row[1 + at];
                }
            }
            let (sixteens, rest) = pairs.split_at(dim / 16 * 16);
            let (fours, ones) = rest.split_at(rest.len() / 4 * 4);
            let pieces = sixteens.chunks(16).chain(fours.chunks(4)).chain(ones.chunks(1));
            *logit += pieces.fold(0.0 + linear, |sum, piece| sum + sum_by_halves(piece));
            expected_sums.extend(sums);
        }
        let mut sums = inputs.floats(range.len() * dim);
        nn::fm_forward(&examples.batch(), range, &mut sums, &mut logits);
        inputs.assert_same(&sums, &expected_sums);
        inputs.assert_same(&logits, &expected_logits);
    });
}

#[test]
fn the_fm_gradient_by_example_matches_its_twin() {
    at_each_level(300, |inputs| {
        let dim = if inputs.below(8) == 0 { 0 } else { dim(inputs) };
        let examples = Examples::draw(inputs, dim);
        let range = inputs.below(examples.count)..examples.count;
        let fields = Vec::from_iter((0..examples.fields).filter(|_| inputs.below(3) > 0));
        let sums = &terms(inputs, examples.count * dim);
        let logit_gradients = &terms(inputs, examples.count);
        let mlp_len = inputs.pick(&[0, range.len() * fields.len() * dim]);
        let mlp = terms(inputs, mlp_len);
        let mut found = terms(inputs, examples.rows.len());
        let mut expected = found.to_vec();
        let mut mlp_values = mlp.iter();
        for example in range.clone() {
            for &field in &fields {
                let start = examples.start(example, field);
                let scale = logit_gradients[example];
                expected[start] += scale;
                for at in 0..dim {
                    let fm = scale * (sums[example * dim + at] - examples.rows[start + 1 + at]);
                    expected[start + 1 + at] += mlp_values.next().map_or(fm, |mlp| mlp + fm);
                }
            }
        }
        let gradients = examples.gradients(&mut found);
        FmBackward { batch: &examples.batch(), has_pairs: true, sums, logit_gradients, gradients }
            .by_example(range, &fields, &mlp);
        inputs.assert_same(&found, &expected);
    });
}

#[test]
fn the_fm_gradient_by_group_matches_its_twin() {
    at_each_level(300, |inputs| {
        let dim = dim(inputs);
        let examples = Examples::draw(inputs, dim);
        let rows = numbers(inputs, 3, ROWS);
        let groups = numbers(inputs, examples.count, rows.len());
        let sums = &terms(inputs, examples.count * dim);
        let logit_gradients = &terms(inputs, examples.count);
        let mut mlp = terms(inputs, rows.len() * dim);
        let mut found = terms(inputs, examples.rows.len());
        let mut expected = found.to_vec();
        for (group, &row) in rows.iter().enumerate() {
            let members = (0..examples.count).filter(|&example| groups[example] == group as u32);
            let scale = members.clone().fold(0.0, |sum, example| sum + logit_gradients[example]);
            let start = row as usize * (dim + 1);
            expected[start] += scale;
            for at in 0..dim {
                let mut sum = mlp[group * dim + at];
                for example in members.clone() {
                    sum += logit_gradients[example] * sums[example * dim + at];
                }
                expected[start + 1 + at] += sum - scale * examples.rows[start + 1 + at];
            }
        }
        let gradients = examples.gradients(&mut found);
        FmBackward { batch: &examples.batch(), has_pairs: true, sums, logit_gradients, gradients }
            .by_group(&rows, &groups, &mut mlp);
        inputs.assert_same(&found, &expected);
    });
}
