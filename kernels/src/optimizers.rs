//! Update rules, for rows of a table and for dense weights. The formulas are `torch.optim`'s.

use crate::lanes::{dispatch_rows, update};
use crate::rows::{ABSENT, prefetch_ahead};
use crate::simd::dispatch;
use crate::threads::rows_per_task;

/// How a row follows its gradient `g`. A rate `lr` is the one for this step, after any decay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowRule {
    /// `w -= lr * g`, with no state.
    Sgd {
        /// The learning rate.
        lr: f32,
    },
    /// `s += g * g`, then `w -= lr * (g / (sqrt(s) + eps))`. The state is one `s` for each weight.
    Adagrad {
        /// The learning rate.
        lr: f32,
        /// Keeps the divisor above zero.
        eps: f32,
    },
}

impl RowRule {
    /// The number of state values that follow a row of `width` weights.
    pub fn state_width(&self, width: usize) -> usize {
        match self {
            Self::Sgd { .. } => 0,
            Self::Adagrad { .. } => width,
        }
    }
}

/// Applies row `i` of `gradients` to the row at `slab[slots[i] * stride..]`: `width` weights, then
/// their state. Slots are distinct, and [`ABSENT`] is skipped.
pub fn update_rows(
    rule: RowRule,
    slab: &mut [f32],
    stride: usize,
    width: usize,
    slots: &[u32],
    gradients: &[f32],
) {
    assert_eq!(gradients.len(), slots.len() * width, "`gradients` needs one row for each slot");
    let needed = width + rule.state_width(width);
    assert!(stride >= needed, "{rule:?} needs {needed} values a row, but the stride is {stride}");
    if gradients.is_empty() {
        return;
    }
    match rule {
        RowRule::Sgd { lr } => dispatch_rows(
            width,
            #[inline(always)]
            move |width| {
                for_each_row(
                    slab,
                    stride,
                    width,
                    slots,
                    gradients.chunks_exact(width),
                    #[inline(always)]
                    |row, gradient| {
                        update([row], gradient, sgd_rule(lr));
                    },
                );
            },
        ),
        RowRule::Adagrad { lr, eps } => dispatch_rows(
            width,
            #[inline(always)]
            move |width| {
                for_each_row(
                    slab,
                    stride,
                    2 * width,
                    slots,
                    gradients.chunks_exact(width),
                    #[inline(always)]
                    |row, gradient| {
                        update(row.split_at_mut(width).into(), gradient, adagrad_rule(lr, eps));
                    },
                );
            },
        ),
    }
}

#[inline(always)]
fn for_each_row<'a>(
    slab: &mut [f32],
    stride: usize,
    len: usize,
    slots: &[u32],
    gradients: impl Iterator<Item = &'a [f32]>,
    apply: impl Fn(&mut [f32], &[f32]),
) {
    for (at, (gradient, &slot)) in gradients.zip(slots).enumerate() {
        prefetch_ahead(slab, stride, len, slots, at);
        if slot != ABSENT {
            apply(&mut slab[slot as usize * stride..][..len], gradient);
        }
    }
}

/// One step of [`RowRule::Sgd`] on dense weights.
pub fn sgd(weights: &mut [f32], gradient: &[f32], lr: f32) {
    update_dense([weights], gradient, sgd_rule(lr));
}

/// One step of [`RowRule::Adagrad`] on dense weights.
pub fn adagrad(weights: &mut [f32], sums: &mut [f32], gradient: &[f32], lr: f32, eps: f32) {
    update_dense([weights, sums], gradient, adagrad_rule(lr, eps));
}

/// The hyperparameters of [`adam`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adam {
    /// The learning rate.
    pub lr: f32,
    /// The share of the first moment that survives a step.
    pub beta1: f32,
    /// The share of the second moment that survives a step.
    pub beta2: f32,
    /// Keeps the divisor above zero. It is added after bias correction.
    pub eps: f32,
}

/// Step number `step`, counted from 1, of `torch.optim.Adam`. Both moments start as zeros.
///
/// Where the gradient stays 0, as in a dead unit, moments would decay into subnormal numbers and
/// stick there, slowing every later step many times over. So a first moment under 2^-100 and a
/// subnormal second moment become 0. This is arithmetic, not a CPU mode, so it is the same anywhere.
pub fn adam(
    rule: Adam,
    step: u64,
    weights: &mut [f32],
    first_moment: &mut [f32],
    second_moment: &mut [f32],
    gradient: &[f32],
) {
    // High enough that the first moment times the step size is not subnormal either.
    const LEAST_FIRST_MOMENT: f32 = 1.0 / (1u128 << 100) as f32;

    assert!(step >= 1, "Adam's steps are counted from 1");
    let Adam { lr, beta1, beta2, eps } = rule;
    let step_size = (f64::from(lr) / (1.0 - power(beta1, step))) as f32;
    let correction = (1.0 / (1.0 - power(beta2, step)).sqrt()) as f32;
    update_dense(
        [weights, first_moment, second_moment],
        gradient,
        #[inline(always)]
        move |[weight, first, second], g| {
            let first = flush(first + (1.0 - beta1) * (g - first), LEAST_FIRST_MOMENT);
            let second = flush(beta2 * second + (1.0 - beta2) * g * g, f32::MIN_POSITIVE);
            [weight - step_size * (first / (second.sqrt() * correction + eps)), first, second]
        },
    );
}

#[inline(always)]
fn sgd_rule(lr: f32) -> impl Fn([f32; 1], f32) -> [f32; 1] + Copy {
    move |[weight], g| [weight - lr * g]
}

#[inline(always)]
fn adagrad_rule(lr: f32, eps: f32) -> impl Fn([f32; 2], f32) -> [f32; 2] + Copy {
    move |[weight, sum], g| {
        let sum = sum + g * g;
        [weight - lr * (g / (sum.sqrt() + eps)), sum]
    }
}

#[inline(always)]
fn flush(value: f32, least: f32) -> f32 {
    if value.abs() < least { 0.0 } else { value }
}

/// By repeated squaring, because `powi` and `powf` may round differently from platform to platform.
fn power(base: f32, exponent: u64) -> f64 {
    (0..u64::BITS).rev().fold(1.0, |result, bit| {
        result * result * if (exponent >> bit) & 1 == 1 { f64::from(base) } else { 1.0 }
    })
}

fn update_dense<const TARGETS: usize>(
    targets: [&mut [f32]; TARGETS],
    gradient: &[f32],
    rule: impl Fn([f32; TARGETS], f32) -> [f32; TARGETS] + Copy + Send + Sync,
) {
    assert!(
        targets.iter().all(|target| target.len() == gradient.len()),
        "weights and state must be as long as the gradient",
    );
    let run = move |targets: [&mut [f32]; TARGETS], gradient: &[f32]| {
        dispatch(
            #[inline(always)]
            move |_| update(targets, gradient, rule),
        );
    };
    let Some(len) = rows_per_task(gradient.len(), 1) else { return run(targets, gradient) };
    rayon::in_place_scope(|scope| {
        let mut runs = targets.map(|target| target.chunks_mut(len));
        for gradient in gradient.chunks(len) {
            let targets = runs.each_mut().map(|runs| runs.next().expect("lengths are equal"));
            scope.spawn(move |_| run(targets, gradient));
        }
    });
}
