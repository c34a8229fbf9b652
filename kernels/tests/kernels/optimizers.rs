use rowferry_kernels::{
    ABSENT, Adam, Deduper, Executor, RowRule, adagrad, adam, scatter_add, sgd, update_rows,
};

use crate::inputs::{assert_close, at_each_level};

pub const ADAM: Adam = Adam { lr: 0.1, beta1: 0.9, beta2: 0.999, eps: 1e-8 };

fn adagrad_twin(weight: f32, sum: f32, g: f32, lr: f32, eps: f32) -> (f32, f32) {
    let sum = sum + g * g;
    (weight - lr * (g / (sum.sqrt() + eps)), sum)
}

/// The expected values follow `torch.optim`. Without merging, Adagrad would give 0.835 first.
#[test]
fn merged_row_updates_agree_with_torch() {
    let train = |rule: RowRule| {
        let stride = 2 + rule.state_width(2);
        let mut slab = [1.0, 1.0, 0.0, 0.0][..stride].repeat(3);
        let steps: [(&[u64], &[f32]); 3] =
            [(&[0, 0], &[1.0, 2.0, 3.0, -2.0]), (&[1], &[0.5, -1.0]), (&[0], &[-1.0, 1.0])];
        for (ids, gradients) in steps {
            let mut unique = Vec::new();
            let mut index = Vec::new();
            let mut merged = [0.0; 2];
            Deduper::default().dedupe(ids, &mut unique, &mut index);
            scatter_add(gradients, 2, &index, 1.0, &mut merged);
            update_rows(rule, &mut slab, stride, 2, &[unique[0] as u32], &merged);
        }
        slab.chunks(stride).flat_map(|row| [row[0], row[1]]).collect::<Vec<_>>()
    };
    assert_close(&train(RowRule::Sgd { lr: 0.1 }), &[0.7, 0.9, 0.95, 1.1, 1.0, 1.0]);
    let adagrad = RowRule::Adagrad { lr: 0.1, eps: 1e-10 };
    assert_close(&train(adagrad), &[0.924254, 0.9, 0.9, 1.1, 1.0, 1.0]);
}

/// The expected values are from `torch.optim` 2.16. The last gradient is as small as `eps`, so it
/// shows where `eps` is added.
#[test]
fn dense_updates_agree_with_torch() {
    let gradients = [[0.5, -1.0, 0.0, 1e-8], [0.25, 2.0, 0.0, 1e-8], [-4.0, 0.0, 3.0, -1e-8]];
    let [mut by_adam, mut by_adagrad, mut by_sgd] = [[1.0, -2.0, 0.5, 0.0]; 3];
    let [mut first, mut second, mut sums] = [[0.0; 4]; 3];
    for (step, gradient) in (1..).zip(&gradients) {
        adam(&Executor::serial(), ADAM, step, &mut by_adam, &mut first, &mut second, gradient);
        adagrad(&Executor::serial(), &mut by_adagrad, &mut sums, gradient, 0.1, 1e-8);
        sgd(&Executor::serial(), &mut by_sgd, gradient, 0.1);
    }
    assert_close(&by_adam, &[0.860085, -1.96491, 0.436119, -0.1131]);
    assert_close(&by_adagrad, &[0.954316, -1.989443, 0.4, -0.054819]);
    assert_close(&by_sgd, &[1.325, -2.1, 0.2, 0.0]);
}

#[test]
fn a_dead_units_moments_reach_zero_without_turning_subnormal() {
    let [mut weight, mut first, mut second] = [[0.0]; 3];
    adam(&Executor::serial(), ADAM, 1, &mut weight, &mut first, &mut second, &[1e-16]);
    for step in 2..10_000 {
        adam(&Executor::serial(), ADAM, step, &mut weight, &mut first, &mut second, &[0.0]);
        assert!(!first[0].is_subnormal() && !second[0].is_subnormal(), "step {step}");
    }
    assert_eq!((first, second), ([0.0], [0.0]));
}

#[test]
fn row_updates_match_their_twins() {
    at_each_level(300, |inputs| {
        let width = inputs.width();
        let lr = inputs.ordinary();
        let eps = 1e-10;
        let rule = inputs.pick(&[RowRule::Sgd { lr }, RowRule::Adagrad { lr, eps }]);
        let stride = width + rule.state_width(width) + inputs.below(3);
        let slots: Vec<_> =
            (0..inputs.below(31) as u32).map(|n| inputs.pick(&[n * 7 % 31, ABSENT])).collect();
        let mut slab = inputs.unaligned(31 * stride, |inputs| inputs.float().abs());
        let gradients = inputs.floats(slots.len() * width);

        let mut expected = slab.to_vec();
        for (at, &slot) in slots.iter().enumerate().filter(|&(_, &slot)| slot != ABSENT) {
            for column in 0..width {
                let cell = slot as usize * stride + column;
                let g = gradients[at * width + column];
                match rule {
                    RowRule::RowwiseAdagrad { .. }
                    | RowRule::SparseAdam { .. }
                    | RowRule::Momentum(_)
                    | RowRule::Adam(_)
                    | RowRule::Ftrl { .. } => unreachable!("these have their own test"),
                    RowRule::Sgd { .. } => expected[cell] -= lr * g,
                    RowRule::Adagrad { .. } => {
                        (expected[cell], expected[cell + width]) =
                            adagrad_twin(slab[cell], slab[cell + width], g, lr, eps);
                    }
                }
            }
        }
        update_rows(rule, &mut slab, stride, width, &slots, &gradients);
        inputs.assert_same(&slab, &expected);
    });
}

#[test]
fn dense_updates_match_their_twins() {
    at_each_level(200, |inputs| {
        let len = inputs.below(150);
        let start = inputs.floats(len);
        let gradient = inputs.floats(len);
        let moment = inputs.floats(len);
        let squares = inputs.unaligned(len, |inputs| inputs.float().abs());
        let Adam { lr, beta1, beta2, eps } = ADAM;

        let mut weights = start.clone();
        sgd(&Executor::serial(), &mut weights, &gradient, lr);
        for i in 0..len {
            inputs.assert_same(&[weights[i]], &[start[i] - lr * gradient[i]]);
        }

        let mut weights = start.clone();
        let mut sums = squares.clone();
        adagrad(&Executor::serial(), &mut weights, &mut sums, &gradient, lr, eps);
        for i in 0..len {
            let (weight, sum) = adagrad_twin(start[i], squares[i], gradient[i], lr, eps);
            inputs.assert_same(&[weights[i], sums[i]], &[weight, sum]);
        }

        let step = inputs.pick(&[1, 2, 77, 5000, 1 << 40]);
        let mut weights = start.clone();
        let mut first = moment.clone();
        let mut second = squares.clone();
        adam(&Executor::serial(), ADAM, step, &mut weights, &mut first, &mut second, &gradient);
        let bias = |beta: f32| 1.0 - f64::from(beta).powf(step as f64);
        let step_size = (f64::from(lr) / bias(beta1)) as f32;
        let correction = (1.0 / bias(beta2).sqrt()) as f32;
        for i in 0..len {
            let m = moment[i] + (1.0 - beta1) * (gradient[i] - moment[i]);
            let m = if m.abs() < 2f32.powi(-100) { 0.0 } else { m };
            let v = beta2 * squares[i] + (1.0 - beta2) * gradient[i] * gradient[i];
            let v = if v.is_subnormal() { 0.0 } else { v };
            let weight = start[i] - step_size * (m / (v.sqrt() * correction + eps));
            inputs.assert_same(&[weights[i], first[i], second[i]], &[weight, m, v]);
        }
    });
}

#[test]
fn a_dense_step_after_a_gap_matches_its_twin() {
    use rowferry_kernels::{AdamStep, Adjustment, Drift, Gap, Pair, catch_up_rows, read_caught_up};

    let pairs = [Pair { weights: [0.5, 0.25], eps: [1e-3, 2e-3] }];
    let drift = Drift { ww: 0.75, wm: -0.25, mw: 0.125, mm: 0.5, vv: 0.875 };
    let gap = |stamp| (stamp == 3.0).then_some(Gap { drift, pairs: &pairs, pairs_left: 0.5 });
    let adjustment = Adjustment { l1: 0.1, l2: 0.2, limit: Some(0.7), decay: 0.3 };
    let step = AdamStep {
        shrink: 0.99,
        step_size: 0.1,
        uptake1: 0.1,
        beta2: 0.9,
        uptake2: 0.1,
        correction: 1.5,
        eps: 1e-8,
    };
    at_each_level(300, |inputs| {
        let width = inputs.width().max(1);
        let stride = 3 * width + 1;
        let mut slab: Vec<f32> = (0..2 * stride).map(|_| inputs.ordinary()).collect();
        slab[stride + 2 * width..].iter_mut().for_each(|v| *v = v.abs());
        slab[2 * stride - 1] = 3.0;
        let mut gradient: Vec<f32> = (0..width).map(|_| inputs.ordinary()).collect();
        let mut expected = slab.clone();
        expected[2 * stride - 1] = 9.0;
        let mut expected_read = Vec::new();
        for (at, &g) in gradient.iter().enumerate() {
            let places = [0, 1, 2].map(|array| stride + array * width + at);
            let [w, m, v] = places.map(|place| slab[place]);
            let moved = 0.25 * (m / (v.sqrt() + 1e-3)) + 0.125 * (m / (v.sqrt() + 2e-3));
            let (w, m, v) = (0.75 * w - 0.25 * m - moved, 0.125 * w + 0.5 * m, 0.875 * v);
            expected_read.push(w);
            let sign = if w == 0.0 { 0.0 } else { w.signum() };
            let g = (g + (0.2 * w + 0.1 * sign)).clamp(-0.7, 0.7) + 0.3 * w;
            let (m, v) = (m + 0.1 * (g - m), 0.9 * v + 0.1 * g * g);
            let w = 0.99 * w - 0.1 * (m / (v.sqrt() * 1.5 + 1e-8));
            for (place, value) in places.into_iter().zip([w, m, v]) {
                expected[place] = value;
            }
        }
        let mut read = vec![0.0; width];
        read_caught_up(&gap, (&slab, stride), width, &[1], &mut read);
        inputs.assert_same(&read, &expected_read);
        catch_up_rows(&gap, (&mut slab, stride), width, &[ABSENT, 1], 9.0);
        adjustment.apply(&slab, stride, width, &[1], &mut gradient);
        update_rows(RowRule::Adam(step), &mut slab, stride, width, &[1], &gradient);
        inputs.assert_same(&slab, &expected);
    });
}

#[test]
fn rowwise_adagrad_sparse_adam_and_ftrl_match_their_twins() {
    let lr = 0.1;
    let eps = 1e-8;
    let uptake1 = 0.1;
    let uptake2 = 0.001;
    let l1 = 0.3;
    let l2 = 0.5;
    let beta = 0.25;
    let rules = [
        RowRule::RowwiseAdagrad { lr, eps },
        RowRule::SparseAdam { lr, uptake1, uptake2, eps },
        RowRule::Ftrl { lr, l1, l2, beta },
    ];
    at_each_level(300, |inputs| {
        let rule = inputs.pick(&rules);
        let width = inputs.width().max(1);
        let stride = width + rule.state_width(width);
        let mut slab = inputs.floats(3 * stride);
        let gradient = inputs.floats(width);
        let mut expected = slab.to_vec();
        let (weights, state) = expected[stride..2 * stride].split_at_mut(width);
        if let RowRule::RowwiseAdagrad { .. } = rule {
            state[0] += gradient.iter().fold(0.0, |sum, g| sum + g * g) / width as f32;
        }
        for (at, (w, &g)) in weights.iter_mut().zip(gradient.iter()).enumerate() {
            if let RowRule::RowwiseAdagrad { .. } = rule {
                *w -= lr / (state[0].sqrt() + eps) * g;
            } else if let RowRule::SparseAdam { .. } = rule {
                state[at] += uptake1 * (g - state[at]);
                state[width + at] += uptake2 * (g * g - state[width + at]);
                *w -= lr * (state[at] / (state[width + at].sqrt() + eps));
            } else {
                let before = state[at];
                state[at] += g * g;
                state[width + at] += g - (state[at].sqrt() - before.sqrt()) / lr * *w;
                let z = state[width + at];
                let divisor = (state[at].sqrt() + beta) / lr + 2.0 * l2;
                *w = if divisor > 0.0 { (z.max(-l1).min(l1) - z) / divisor } else { 0.0 };
            }
        }
        update_rows(rule, &mut slab, stride, width, &[1], &gradient);
        inputs.assert_same(&slab, &expected);
    });
}
