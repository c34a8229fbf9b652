//! From an optimizer's hyperparameters to the kernel's constants for one step.

use rowferry_kernels::RowRule;

use crate::proto::{Optimizer, Rule};

impl Rule {
    /// The name that messages use.
    pub fn label(self) -> &'static str {
        match self {
            Self::None => "no optimizer",
            Self::Sgd => "SGD",
            Self::Adagrad => "Adagrad",
        }
    }

    /// The values of optimizer state beside a row of `width` weights.
    pub(crate) fn state_width(self, width: usize) -> usize {
        let optimizer = Optimizer { rule: self.into(), ..Optimizer::default() };
        at_step(&optimizer, 1).map_or(0, |rule| rule.state_width(width))
    }
}

/// Refuses hyperparameters that could put a NaN in a row.
pub fn check_optimizer(optimizer: &Optimizer) -> Result<(), String> {
    let Optimizer { lr, eps, lr_decay, .. } = *optimizer;
    for (name, value) in [("lr", lr), ("eps", eps), ("lr_decay", lr_decay)] {
        if !(value >= 0.0 && (value as f32).is_finite()) {
            return Err(format!("{name} is {value}, but must be finite and not negative"));
        }
    }
    if optimizer.rule() == Rule::Adagrad && eps as f32 == 0.0 {
        return Err("eps is 0, which turns a zero gradient into NaN; use a tiny one".to_owned());
    }
    Ok(())
}

/// The rule for a table's `step`-th update, counted from 1. A frozen table has none.
pub(crate) fn at_step(optimizer: &Optimizer, step: u64) -> Option<RowRule> {
    let Optimizer { lr, eps, lr_decay, .. } = *optimizer;
    Some(match optimizer.rule() {
        Rule::None => return None,
        Rule::Sgd => RowRule::Sgd { lr: lr as f32 },
        Rule::Adagrad => {
            let lr = lr / (1.0 + (step - 1) as f64 * lr_decay);
            RowRule::Adagrad { lr: lr as f32, eps: eps as f32 }
        }
    })
}
