//! Update rules and their hyperparameters.

use std::fmt;

use rowferry_pserver::{check_optimizer, proto};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Sgd,
    Adagrad,
    Adam,
}

/// An update rule, with the formulas and defaults of `torch.optim`.
///
/// ```
/// let optimizer = rowferry::Optimizer::adagrad(0.02).eps(1e-8);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    pub(crate) kind: Kind,
    pub(crate) lr: f64,
    pub(crate) eps: f64,
    pub(crate) lr_decay: f64,
    pub(crate) initial_accumulator: f64,
    pub(crate) betas: (f64, f64),
}

impl Optimizer {
    fn new(kind: Kind, lr: f64, eps: f64) -> Self {
        Self { kind, lr, eps, lr_decay: 0.0, initial_accumulator: 0.0, betas: (0.9, 0.999) }
    }

    /// Plain gradient descent.
    pub fn sgd(lr: f64) -> Self {
        Self::new(Kind::Sgd, lr, 0.0)
    }

    /// Adagrad, with `eps` 1e-10.
    pub fn adagrad(lr: f64) -> Self {
        Self::new(Kind::Adagrad, lr, 1e-10)
    }

    /// Adam, with `betas` 0.9 and 0.999 and `eps` 1e-8.
    pub fn adam(lr: f64) -> Self {
        Self::new(Kind::Adam, lr, 1e-8)
    }

    /// The term that keeps the divisor above 0.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// For Adagrad: step `t` uses the rate `lr / (1 + (t - 1) × lr_decay)`.
    pub fn lr_decay(self, lr_decay: f64) -> Self {
        Self { lr_decay, ..self }
    }

    /// For Adagrad: the first value of the sum of squares.
    pub fn initial_accumulator(self, initial_accumulator: f64) -> Self {
        Self { initial_accumulator, ..self }
    }

    /// For Adam: the decay rates of the two moments.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: (beta1, beta2), ..self }
    }

    /// The message that travels with each round.
    pub(crate) fn on_rows(&self) -> proto::Optimizer {
        let rule = match self.kind {
            Kind::Sgd => proto::Rule::Sgd,
            Kind::Adagrad | Kind::Adam => proto::Rule::Adagrad,
        };
        proto::Optimizer { rule: rule.into(), lr: self.lr, eps: self.eps, lr_decay: self.lr_decay }
    }

    /// Refuses hyperparameters that make no sense for the variable `name`.
    pub(crate) fn check(&self, name: &str) -> Result<()> {
        let refuse = |why| Error::invalid(format!("the optimizer of {name:?}: {why}"));
        let (beta1, beta2) = self.betas;
        if !((0.0..1.0).contains(&beta1) && (0.0..1.0).contains(&beta2)) {
            return Err(refuse(format!(
                "betas are {beta1} and {beta2}, but must be from 0 to below 1"
            )));
        }
        if !(0.0..=f32::MAX.into()).contains(&self.initial_accumulator) {
            return Err(refuse(
                "the initial accumulator must be finite and not negative".to_owned(),
            ));
        }
        check_optimizer(&self.on_rows()).map_err(refuse)
    }

    /// Checks that `self` can take over the state of `current`.
    pub(crate) fn check_successor(&self, current: Option<&Self>, name: &str) -> Result<()> {
        if current.is_none_or(|current| current.kind != self.kind) {
            return Err(Error::invalid(format!(
                "{name:?} was not declared with {:?}; only hyperparameters can change",
                self.kind
            )));
        }
        self.check(name)
    }
}

/// The rule and the hyperparameters that it uses.
impl fmt::Display for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, lr, eps, lr_decay, initial_accumulator, betas, .. } = self;
        write!(f, "{kind:?} lr {lr:?}")?;
        match kind {
            Kind::Sgd => Ok(()),
            Kind::Adam => write!(f, " eps {eps:?} betas {betas:?}"),
            _ => write!(f, " eps {eps:?} decay {lr_decay:?} from {initial_accumulator:?}"),
        }
    }
}
