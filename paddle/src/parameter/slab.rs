//! A parameter of which every row exists, with Paddle's optimizers.

use rowferry_kernels::{RowRule, gather, scatter_add, update_rows};
use rowferry_table::Pages;

use super::gradient::Gradient;
use crate::config::{Declaration, Form};
use crate::names;
use crate::optimizer::Optimizer;

/// Paddle's names for Adam's `beta1` and `beta2` to the power of the next step.
const POWERS: [&str; 2] = ["beta1_pow_acc", "beta2_pow_acc"];

pub(crate) struct Slab {
    /// Each row's weights, then its optimizer state.
    pub(super) values: Pages<f32>,
    pub(super) height: usize,
    pub(super) width: usize,
    optimizer: Optimizer,
    form: Form,
    pub(super) powers: Vec<f32>,
}

/// One of the tensors of a slab, by its place.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    /// The weights are 0, and state follows.
    Columns(usize),
    Power(usize),
}

impl Slab {
    pub(crate) fn new(declared: &Declaration, optimizer: Optimizer) -> Result<Self, String> {
        let height = declared.height();
        let width = declared.width();
        let len = height * width * (1 + optimizer.states().len());
        let room = rowferry_pserver::usable_memory();
        if height >= u32::MAX as usize || 4 * len as u64 > room {
            return Err(format!(
                "it takes {} bytes in {height} rows, and the most is {room} bytes or 2^32 - 2 rows; use more servers",
                4 * len
            ));
        }
        let values = Pages::filled(len).map_err(|why| why.to_string())?;
        let powers = match optimizer {
            Optimizer::Adam { beta1, beta2, .. } => vec![beta1, beta2],
            _ => Vec::new(),
        };
        Ok(Self { values, height, width, optimizer, form: declared.gradient, powers })
    }

    pub(super) fn stride(&self) -> usize {
        self.width * (1 + self.optimizer.states().len())
    }

    /// The parameter and its optimizer's state, as Paddle names them.
    pub(crate) fn parts(&self, name: &str) -> Vec<(String, Part)> {
        let mut parts = vec![(name.to_owned(), Part::Columns(0))];
        for (state, at) in self.optimizer.states().iter().zip(1..) {
            parts.push((names::state_of(name, state), Part::Columns(at)));
        }
        for (at, power) in POWERS[..self.powers.len()].iter().enumerate() {
            parts.push((names::state_of(name, power), Part::Power(at)));
        }
        parts
    }

    pub(super) fn all_rows(&self) -> Vec<u32> {
        (0..self.height as u32).collect()
    }

    pub(crate) fn whole(&self, part: Part) -> Vec<f32> {
        match part {
            Part::Columns(at) => self.columns(at, &self.all_rows()),
            Part::Power(at) => vec![self.powers[at]],
        }
    }

    pub(crate) fn rows(&self, ids: &[u64]) -> Vec<f32> {
        self.columns(0, &ids.iter().map(|&id| id as u32).collect::<Vec<_>>())
    }

    fn columns(&self, part: usize, slots: &[u32]) -> Vec<f32> {
        let mut out = vec![0.0; slots.len() * self.width];
        gather(&self.values[part * self.width..], self.stride(), self.width, slots, &mut out);
        out
    }

    /// One step with `factor` times the sum of `terms`.
    pub(crate) fn update(&mut self, terms: &[Gradient], factor: f32) {
        let Self { height, width, .. } = *self;
        let stride = self.stride();
        // Paddle's momentum and Adam also move the rows that have no gradient.
        let sum = || Gradient::sum(terms, factor, height, width);
        let dense_sum = || Gradient::dense_sum(terms, factor, height, width);
        let (rule, gradient) = match (self.optimizer, terms) {
            (Optimizer::Sgd { lr }, [term]) if factor == 1.0 => {
                let weights = &mut self.values[..height * width];
                return scatter_add(&term.values, width, &term.slots(height), -lr, weights);
            }
            (Optimizer::Sgd { lr }, _) => (RowRule::Sgd { lr }, sum()),
            (Optimizer::Adagrad { lr, epsilon: eps }, _) => (RowRule::Adagrad { lr, eps }, sum()),
            (Optimizer::Adam { lr, beta1, beta2, epsilon }, _) => {
                (self.next_adam(lr, [beta1, beta2], epsilon), dense_sum())
            }
            (Optimizer::Momentum { lr, mu }, _) => {
                let sums = dense_sum().values;
                for (row, sums) in self.values.chunks_exact_mut(stride).zip(sums.chunks(width)) {
                    let (weights, velocities) = row.split_at_mut(width);
                    for ((weight, velocity), sum) in weights.iter_mut().zip(velocities).zip(sums) {
                        *velocity = mu * *velocity + sum;
                        *weight -= lr * *velocity;
                    }
                }
                return;
            }
        };
        let slots = gradient.slots(height);
        update_rows(rule, &mut self.values, stride, width, &slots, &gradient.values);
    }

    fn next_adam(&mut self, lr: f32, [beta1, beta2]: [f32; 2], eps: f32) -> RowRule {
        let before = [self.powers[0], self.powers[1]];
        let after = [before[0] * beta1, before[1] * beta2];
        self.powers.copy_from_slice(&after);
        // For rows, Paddle 1.8.5 advances the powers first, so that its steps count from 2.
        let [power1, power2] = if self.form == Form::Rows { after } else { before };
        let lr = lr * (1.0 - power2).sqrt() / (1.0 - power1);
        RowRule::SparseAdam { lr, uptake1: 1.0 - beta1, uptake2: 1.0 - beta2, eps }
    }
}
