//! From an optimizer's hyperparameters to the kernel's constants for one step.

use rowferry_kernels::{AdamStep, MomentumStep, RowRule, power};

/// How gradients change a table's rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Rule {
    /// The table is frozen.
    #[default]
    None,
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    SparseAdam,
    Ftrl,
    /// SGD with weight decay. This and the next two move rows that have no gradient too.
    DecayingSgd,
    Momentum,
    Adam,
}

/// A rule and its hyperparameters. It ignores those that it does not use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Optimizer {
    pub rule: Rule,
    pub lr: f64,
    pub eps: f64,
    pub lr_decay: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub l1: f64,
    pub l2: f64,
    pub beta: f64,
    pub weight_decay: f64,
    /// Adam's decay shrinks the weights, and is no part of the gradient.
    pub is_decoupled: bool,
    pub momentum: f64,
    pub dampening: f64,
    pub is_nesterov: bool,
}

impl Rule {
    /// The name that messages use.
    pub fn label(self) -> &'static str {
        match self {
            Self::None => "no optimizer",
            Self::Sgd => "SGD",
            Self::Adagrad => "Adagrad",
            Self::RowwiseAdagrad => "row-wise Adagrad",
            Self::SparseAdam => "SparseAdam",
            Self::Ftrl => "FTRL",
            Self::DecayingSgd => "SGD with weight decay",
            Self::Momentum => "SGD with momentum",
            Self::Adam => "Adam",
        }
    }

    /// Whether a row moves in a step that has no gradient for it. Its record then ends with a stamp.
    pub fn moves_idle_rows(self) -> bool {
        matches!(self, Self::DecayingSgd | Self::Momentum | Self::Adam)
    }

    /// The values of state beside a row of `width` weights, and how many of them are accumulators.
    pub fn state_widths(self, width: usize) -> (usize, usize) {
        let rule = Optimizer { rule: self, ..Optimizer::default() }.at_step(1);
        rule.map_or((0, 0), |rule| (rule.state_width(width), rule.accumulator_width(width)))
    }
}

impl Optimizer {
    /// Refuses hyperparameters that could put a NaN in a row.
    pub fn check(&self) -> Result<(), String> {
        let Self { lr, eps, lr_decay, beta1, beta2, l1, l2, beta, .. } = *self;
        let non_negative = [
            ("lr", lr),
            ("eps", eps),
            ("lr_decay", lr_decay),
            ("l1", l1),
            ("l2", l2),
            ("beta", beta),
            ("weight_decay", self.weight_decay),
            ("momentum", self.momentum),
            ("dampening", self.dampening),
        ];
        for (name, value) in non_negative {
            if !(value >= 0.0 && (value as f32).is_finite()) {
                return Err(format!("{name} is {value}, but must be finite and not negative"));
            }
        }
        if !((0.0..1.0).contains(&beta1) && (0.0..1.0).contains(&beta2)) {
            return Err(format!("betas are {beta1} and {beta2}, but must be from 0 to below 1"));
        }
        match self.rule {
            Rule::Adam if self.is_decoupled && lr * self.weight_decay >= 1.0 => Err(format!(
                "lr × weight_decay is {}, which would wipe out the weights; keep it below 1",
                lr * self.weight_decay
            )),
            Rule::Ftrl if lr as f32 == 0.0 => Err("lr is 0, but FTRL divides by it".to_owned()),
            Rule::Adagrad | Rule::RowwiseAdagrad | Rule::SparseAdam | Rule::Adam
                if eps as f32 == 0.0 =>
            {
                Err("eps is 0, which turns a zero gradient into NaN; use a tiny one".to_owned())
            }
            _ => Ok(()),
        }
    }

    /// The share of a weight that is added to its gradient.
    pub fn coupled_decay(&self) -> f32 {
        match self.rule {
            Rule::DecayingSgd | Rule::Momentum | Rule::Adagrad => self.weight_decay as f32,
            Rule::Adam if !self.is_decoupled => self.weight_decay as f32,
            _ => 0.0,
        }
    }

    /// The same, but only for the rows that a step has a gradient for. FTRL has an `l2` of its own.
    pub fn decay_of_given_rows(&self) -> f32 {
        match self.rule {
            Rule::Sgd | Rule::Adagrad | Rule::RowwiseAdagrad | Rule::SparseAdam => self.l2 as f32,
            _ => 0.0,
        }
    }

    /// Whether each step must visit every row, since the path of an idle one has no closed form.
    pub fn needs_sweep(&self) -> bool {
        matches!(self.rule, Rule::Adagrad | Rule::Adam) && self.coupled_decay() != 0.0
    }

    fn momentum_step(&self, step: u64) -> MomentumStep {
        let (lr, momentum) = (self.lr as f32, self.momentum as f32);
        // torch leaves the velocity alone without momentum, and does not dampen the first step.
        if momentum == 0.0 {
            return MomentumStep { lr, keep: 1.0, uptake: 0.0, direct: 1.0, carried: 0.0 };
        }
        let uptake = if step == 1 { 1.0 } else { (1.0 - self.dampening) as f32 };
        let (direct, carried) = if self.is_nesterov { (1.0, momentum) } else { (0.0, 1.0) };
        MomentumStep { lr, keep: momentum, uptake, direct, carried }
    }

    fn adam_step(&self, step: u64) -> AdamStep {
        let Self { lr, eps, beta1, beta2, weight_decay, .. } = *self;
        AdamStep {
            shrink: if self.is_decoupled { (1.0 - lr * weight_decay) as f32 } else { 1.0 },
            step_size: (lr / (1.0 - power(beta1, step))) as f32,
            uptake1: (1.0 - beta1) as f32,
            beta2: beta2 as f32,
            uptake2: (1.0 - beta2) as f32,
            correction: (1.0 / (1.0 - power(beta2, step)).sqrt()) as f32,
            eps: eps as f32,
        }
    }

    /// The rule for a table's `step`-th update, counted from 1. A frozen table has none.
    pub fn at_step(&self, step: u64) -> Option<RowRule> {
        let Self { lr, eps, lr_decay, beta1, beta2, l1, l2, beta, .. } = *self;
        let decayed = (lr / (1.0 + (step - 1) as f64 * lr_decay)) as f32;
        Some(match self.rule {
            Rule::None => return None,
            Rule::Sgd | Rule::DecayingSgd => RowRule::Sgd { lr: lr as f32 },
            Rule::Momentum => RowRule::Momentum(self.momentum_step(step)),
            Rule::Adam => RowRule::Adam(self.adam_step(step)),
            Rule::Adagrad => RowRule::Adagrad { lr: decayed, eps: eps as f32 },
            Rule::RowwiseAdagrad => RowRule::RowwiseAdagrad { lr: decayed, eps: eps as f32 },
            Rule::SparseAdam => RowRule::sparse_adam(lr, (beta1, beta2), eps, step),
            Rule::Ftrl => {
                RowRule::Ftrl { lr: lr as f32, l1: l1 as f32, l2: l2 as f32, beta: beta as f32 }
            }
        })
    }
}
