//! From an optimizer's hyperparameters to the kernel's constants for one step.

use rowferry_kernels::RowRule;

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
        }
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
            Rule::Ftrl if lr as f32 == 0.0 => Err("lr is 0, but FTRL divides by it".to_owned()),
            Rule::Adagrad | Rule::RowwiseAdagrad | Rule::SparseAdam if eps as f32 == 0.0 => {
                Err("eps is 0, which turns a zero gradient into NaN; use a tiny one".to_owned())
            }
            _ => Ok(()),
        }
    }

    /// The rule for a table's `step`-th update, counted from 1. A frozen table has none.
    pub(crate) fn at_step(&self, step: u64) -> Option<RowRule> {
        let Self { lr, eps, lr_decay, beta1, beta2, l1, l2, beta, .. } = *self;
        let decayed = (lr / (1.0 + (step - 1) as f64 * lr_decay)) as f32;
        Some(match self.rule {
            Rule::None => return None,
            Rule::Sgd => RowRule::Sgd { lr: lr as f32 },
            Rule::Adagrad => RowRule::Adagrad { lr: decayed, eps: eps as f32 },
            Rule::RowwiseAdagrad => RowRule::RowwiseAdagrad { lr: decayed, eps: eps as f32 },
            Rule::SparseAdam => RowRule::sparse_adam(lr, (beta1, beta2), eps, step),
            Rule::Ftrl => {
                RowRule::Ftrl { lr: lr as f32, l1: l1 as f32, l2: l2 as f32, beta: beta as f32 }
            }
        })
    }
}
