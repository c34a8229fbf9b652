//! Paddle's optimizers, as a config names them.

use rowferry_table::Rule;
use serde::Deserialize;

#[derive(Clone, Copy, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
pub(crate) enum Optimizer {
    Sgd { lr: f32 },
    Momentum { lr: f32, mu: f32 },
    Adagrad { lr: f32, epsilon: f32 },
    Adam { lr: f32, beta1: f32, beta2: f32, epsilon: f32 },
}

impl Optimizer {
    /// Holds the settings to the limits of rowferry's own rules.
    pub(crate) fn check(self) -> Result<(), String> {
        let (rule, beta1, beta2, eps) = match self {
            Self::Momentum { mu, .. } if !(0.0..1.0).contains(&mu) => {
                return Err(format!("mu is {mu}, but must be from 0 to below 1"));
            }
            Self::Sgd { .. } | Self::Momentum { .. } => (Rule::Sgd, 0.0, 0.0, 0.0),
            Self::Adagrad { epsilon, .. } => (Rule::Adagrad, 0.0, 0.0, epsilon),
            Self::Adam { beta1, beta2, epsilon, .. } => (Rule::SparseAdam, beta1, beta2, epsilon),
        };
        let [lr, beta1, beta2, eps] = [self.lr(), beta1, beta2, eps].map(f64::from);
        rowferry_table::Optimizer { rule, lr, beta1, beta2, eps, ..Default::default() }.check()
    }

    pub(crate) fn lr(self) -> f32 {
        let (Self::Sgd { lr }
        | Self::Momentum { lr, .. }
        | Self::Adagrad { lr, .. }
        | Self::Adam { lr, .. }) = self;
        lr
    }

    /// Paddle's names for the tensors of state, each of the parameter's shape.
    pub(crate) fn states(self) -> &'static [&'static str] {
        match self {
            Self::Sgd { .. } => &[],
            Self::Momentum { .. } => &["velocity"],
            Self::Adagrad { .. } => &["moment"],
            Self::Adam { .. } => &["moment1", "moment2"],
        }
    }
}
