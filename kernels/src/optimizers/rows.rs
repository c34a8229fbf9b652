//! Update rules for the rows of a table. They move the rows that they are given.

use super::dense::{LEAST_FIRST_MOMENT, adagrad_rule, flush, power, sgd_rule};
use crate::rows::{ABSENT, prefetch_ahead};
use crate::simd::{dispatch_rows, update};

/// How a row `w` follows its gradient `g`. A rate `lr` is the one for this step, after any decay,
/// and `eps` keeps a divisor above zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowRule {
    /// `w -= lr * g`, with no state.
    Sgd { lr: f32 },
    /// `s += g * g`, then `w -= lr * (g / (sqrt(s) + eps))`. The state is one `s` for each weight.
    Adagrad { lr: f32, eps: f32 },
    /// Adagrad with one `s` for the whole row, which grows by the mean of `g * g`.
    RowwiseAdagrad { lr: f32, eps: f32 },
    /// `m += uptake1 * (g - m)`, `v += uptake2 * (g * g - v)`, then
    /// `w -= lr * (m / (sqrt(v) + eps))`. The state is every `m`, then every `v`.
    SparseAdam { lr: f32, uptake1: f32, uptake2: f32, eps: f32 },
    /// Follow the regularized leader, with a power of -0.5. The state is every sum of squares `n`,
    /// then every linear term `z`.
    Ftrl { lr: f32, l1: f32, l2: f32, beta: f32 },
    /// The state is one velocity for each weight.
    Momentum(MomentumStep),
    /// The state is as for `SparseAdam`.
    Adam(AdamStep),
}

/// `m = keep * m + uptake * g`, then `w -= lr * (direct * g + carried * m)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MomentumStep {
    pub lr: f32,
    pub keep: f32,
    pub uptake: f32,
    pub direct: f32,
    pub carried: f32,
}

/// `m += uptake1 * (g - m)`, `v = beta2 * v + uptake2 * g * g`, then
/// `w = shrink * w - step_size * (m / (sqrt(v) * correction + eps))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamStep {
    pub shrink: f32,
    pub step_size: f32,
    pub uptake1: f32,
    pub beta2: f32,
    pub uptake2: f32,
    pub correction: f32,
    pub eps: f32,
}

impl RowRule {
    /// Step number `step`, from 1, of `torch.optim.SparseAdam`. Unlike dense Adam, it adds `eps`
    /// before the bias correction, which therefore fits into the rate.
    pub fn sparse_adam(lr: f64, (beta1, beta2): (f64, f64), eps: f64, step: u64) -> Self {
        let lr = lr * (1.0 - power(beta2, step)).sqrt() / (1.0 - power(beta1, step));
        let uptake1 = (1.0 - beta1) as f32;
        let uptake2 = (1.0 - beta2) as f32;
        Self::SparseAdam { lr: lr as f32, uptake1, uptake2, eps: eps as f32 }
    }

    /// The number of state values that follow a row of `width` weights.
    pub fn state_width(&self, width: usize) -> usize {
        match self {
            Self::Sgd { .. } => 0,
            Self::RowwiseAdagrad { .. } => 1,
            Self::Adagrad { .. } | Self::Momentum(_) => width,
            Self::SparseAdam { .. } | Self::Adam(_) | Self::Ftrl { .. } => 2 * width,
        }
    }

    /// How many of those, from the first, start at the initial accumulator. The rest start at 0.
    pub fn accumulator_width(&self, width: usize) -> usize {
        match self {
            Self::SparseAdam { .. } | Self::Adam(_) | Self::Momentum(_) => 0,
            _ => self.state_width(width).min(width),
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
    // Compiles a loop over the rows for one rule, so that nothing is decided inside it.
    macro_rules! for_each_row {
        (|$weights:ident, $state:pat_param, $gradient:ident| $body:expr) => {
            dispatch_rows!(width, move |width| {
                for (at, ($gradient, &slot)) in gradients.chunks_exact(width).zip(slots).enumerate()
                {
                    prefetch_ahead(slab, stride, needed, slots, at);
                    if slot != ABSENT {
                        let ($weights, $state) = slab[slot as usize * stride..].split_at_mut(width);
                        $body
                    }
                }
            })
        };
    }
    match rule {
        RowRule::Sgd { lr } => for_each_row!(|w, _, g| update([w], [g], sgd_rule(lr))),
        RowRule::Adagrad { lr, eps } => for_each_row!(|w, state, g| {
            update([w, &mut state[..g.len()]], [g], adagrad_rule(lr, eps))
        }),
        RowRule::RowwiseAdagrad { lr, eps } => for_each_row!(|w, state, g| {
            state[0] += g.iter().fold(0.0, |sum, g| sum + g * g) / g.len() as f32;
            update([w], [g], sgd_rule(lr / (state[0].sqrt() + eps)))
        }),
        RowRule::SparseAdam { lr, uptake1, uptake2, eps } => for_each_row!(|w, state, g| {
            update(with_two_states(w, state), [g], sparse_adam_rule(lr, uptake1, uptake2, eps))
        }),
        RowRule::Ftrl { lr, l1, l2, beta } => for_each_row!(|w, state, g| {
            update(with_two_states(w, state), [g], ftrl_rule(lr, l1, l2, beta))
        }),
        RowRule::Momentum(step) => for_each_row!(|w, state, g| {
            update([w, &mut state[..g.len()]], [g], momentum_rule(step))
        }),
        RowRule::Adam(step) => {
            for_each_row!(|w, state, g| update(with_two_states(w, state), [g], adam_rule(step)))
        }
    }
}

#[inline(always)]
pub(super) fn momentum_rule(step: MomentumStep) -> impl Fn([f32; 2], [f32; 1]) -> [f32; 2] + Copy {
    let MomentumStep { lr, keep, uptake, direct, carried } = step;
    #[inline(always)]
    move |[weight, velocity], [g]| {
        let velocity = flush(keep * velocity + uptake * g, LEAST_FIRST_MOMENT);
        [weight - lr * (direct * g + carried * velocity), velocity]
    }
}

#[inline(always)]
pub(super) fn adam_rule(step: AdamStep) -> impl Fn([f32; 3], [f32; 1]) -> [f32; 3] + Copy {
    let AdamStep { shrink, step_size, uptake1, beta2, uptake2, correction, eps } = step;
    #[inline(always)]
    move |[weight, first, second], [g]| {
        let first = flush(first + uptake1 * (g - first), LEAST_FIRST_MOMENT);
        let second = flush(beta2 * second + uptake2 * g * g, f32::MIN_POSITIVE);
        [shrink * weight - step_size * (first / (second.sqrt() * correction + eps)), first, second]
    }
}

#[inline(always)]
fn with_two_states<'a>(weights: &'a mut [f32], state: &'a mut [f32]) -> [&'a mut [f32]; 3] {
    let (first, second) = state[..2 * weights.len()].split_at_mut(weights.len());
    [weights, first, second]
}

#[inline(always)]
fn sparse_adam_rule(
    lr: f32,
    uptake1: f32,
    uptake2: f32,
    eps: f32,
) -> impl Fn([f32; 3], [f32; 1]) -> [f32; 3] {
    #[inline(always)]
    move |[weight, first, second], [g]| {
        let first = first + uptake1 * (g - first);
        let second = second + uptake2 * (g * g - second);
        [weight - lr * (first / (second.sqrt() + eps)), first, second]
    }
}

#[inline(always)]
fn ftrl_rule(lr: f32, l1: f32, l2: f32, beta: f32) -> impl Fn([f32; 3], [f32; 1]) -> [f32; 3] {
    #[inline(always)]
    move |[weight, squares, linear], [g]| {
        let grown = squares + g * g;
        let linear = linear + (g - (grown.sqrt() - squares.sqrt()) / lr * weight);
        let curvature = (grown.sqrt() + beta) / lr + 2.0 * l2;
        // With no accumulator and no regularization, a first gradient of 0 would give 0 / 0.
        let weight =
            if curvature > 0.0 { (linear.max(-l1).min(l1) - linear) / curvature } else { 0.0 };
        [weight, grown, linear]
    }
}
