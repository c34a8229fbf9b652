//! Update rules, for dense weights. The formulas are `torch.optim`'s.

use super::rows::{RowRule, adam_rule, momentum_rule};
use crate::executor::{Executor, block_rows};
use crate::simd::{dispatch, update};

/// High enough that the first moment times the step size is not subnormal either.
pub(super) const LEAST_FIRST_MOMENT: f32 = 1.0 / (1u128 << 100) as f32;

/// A step of [`RowRule::Momentum`] or [`RowRule::Adam`], whose state is `first` and `second`.
pub fn dense_step(
    executor: &Executor,
    rule: RowRule,
    [weights, first, second]: [&mut [f32]; 3],
    gradient: &[f32],
) {
    match rule {
        RowRule::Momentum(it) => {
            update_dense(executor, [weights, first], gradient, momentum_rule(it))
        }
        RowRule::Adam(it) => {
            update_dense(executor, [weights, first, second], gradient, adam_rule(it))
        }
        _ => panic!("{rule:?} has a kernel of its own"),
    }
}

pub fn sgd(executor: &Executor, weights: &mut [f32], gradient: &[f32], lr: f32) {
    update_dense(executor, [weights], gradient, sgd_rule(lr));
}

pub fn adagrad(
    executor: &Executor,
    weights: &mut [f32],
    sums: &mut [f32],
    gradient: &[f32],
    lr: f32,
    eps: f32,
) {
    update_dense(executor, [weights, sums], gradient, adagrad_rule(lr, eps));
}

/// The hyperparameters of [`adam`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adam {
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
    executor: &Executor,
    rule: Adam,
    step: u64,
    weights: &mut [f32],
    first_moment: &mut [f32],
    second_moment: &mut [f32],
    gradient: &[f32],
) {
    assert!(step >= 1, "Adam's steps are counted from 1");
    let Adam { lr, beta1, beta2, eps } = rule;
    let step_size = (f64::from(lr) / (1.0 - power(beta1.into(), step))) as f32;
    let correction = (1.0 / (1.0 - power(beta2.into(), step)).sqrt()) as f32;
    update_dense(
        executor,
        [weights, first_moment, second_moment],
        gradient,
        #[inline(always)]
        move |[weight, first, second], [g]| {
            let first = flush(first + (1.0 - beta1) * (g - first), LEAST_FIRST_MOMENT);
            let second = flush(beta2 * second + (1.0 - beta2) * g * g, f32::MIN_POSITIVE);
            [weight - step_size * (first / (second.sqrt() * correction + eps)), first, second]
        },
    );
}

#[inline(always)]
pub(super) fn sgd_rule(lr: f32) -> impl Fn([f32; 1], [f32; 1]) -> [f32; 1] + Copy {
    move |[weight], [g]| [weight - lr * g]
}

#[inline(always)]
pub(super) fn adagrad_rule(lr: f32, eps: f32) -> impl Fn([f32; 2], [f32; 1]) -> [f32; 2] + Copy {
    move |[weight, sum], [g]| {
        let sum = sum + g * g;
        [weight - lr * (g / (sum.sqrt() + eps)), sum]
    }
}

#[inline(always)]
pub(super) fn flush(value: f32, least: f32) -> f32 {
    if value.abs() < least { 0.0 } else { value }
}

/// By repeated squaring, because `powi` and `powf` may round differently from platform to platform.
pub fn power(base: f64, exponent: u64) -> f64 {
    (0..u64::BITS).rev().fold(1.0, |result, bit| {
        result * result * if (exponent >> bit) & 1 == 1 { base } else { 1.0 }
    })
}

fn update_dense<const TARGETS: usize>(
    executor: &Executor,
    targets: [&mut [f32]; TARGETS],
    gradient: &[f32],
    rule: impl Fn([f32; TARGETS], [f32; 1]) -> [f32; TARGETS] + Copy + Send + Sync,
) {
    assert!(
        targets.iter().all(|target| target.len() == gradient.len()),
        "weights and state must be as long as the gradient",
    );
    let block = block_rows(1);
    let mut blocks = targets.map(|target| target.chunks_mut(block));
    let tasks = gradient.chunks(block).map(|gradient| {
        (blocks.each_mut().map(|blocks| blocks.next().expect("lengths are equal")), gradient)
    });
    executor.for_each(gradient.len(), tasks, |(targets, gradient)| {
        dispatch!(move |_| update(targets, [gradient], rule));
    });
}
