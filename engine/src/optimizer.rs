//! Update rules and their hyperparameters.

use std::fmt;

use rowferry_pserver::{check_optimizer, proto};

use crate::{Error, Result};

const BETAS: (f64, f64) = (0.9, 0.999);

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Kind {
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    Adam,
    Ftrl,
}

/// An update rule, with the formulas and defaults of `torch.optim` where it has the rule. In a
/// table, only the rows that have a gradient move. A hyperparameter that the rule does not have is an
/// error where the optimizer is used.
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
    l1: f64,
    l2: f64,
    beta: f64,
}

impl Optimizer {
    fn new(kind: Kind, lr: f64, eps: f64) -> Self {
        Self {
            kind,
            lr,
            eps,
            lr_decay: 0.0,
            initial_accumulator: 0.0,
            betas: BETAS,
            l1: 0.0,
            l2: 0.0,
            beta: 0.0,
        }
    }

    /// Plain gradient descent.
    pub fn sgd(lr: f64) -> Self {
        Self::new(Kind::Sgd, lr, 0.0)
    }

    /// Adagrad, with `eps` 1e-10.
    pub fn adagrad(lr: f64) -> Self {
        Self::new(Kind::Adagrad, lr, 1e-10)
    }

    /// Adagrad with one sum of squares for a whole row, which about halves a table's memory. Its
    /// `eps` is 1e-8. For tables only.
    pub fn rowwise_adagrad(lr: f64) -> Self {
        Self::new(Kind::RowwiseAdagrad, lr, 1e-8)
    }

    /// Follow the regularized leader, as Keras has it, with an initial accumulator of 0.1 and no
    /// regularization. For tables only.
    pub fn ftrl(lr: f64) -> Self {
        Self::new(Kind::Ftrl, lr, 0.0).initial_accumulator(0.1)
    }

    /// Adam, with `betas` 0.9 and 0.999 and `eps` 1e-8. On a table, this is torch's `SparseAdam`.
    pub fn adam(lr: f64) -> Self {
        Self::new(Kind::Adam, lr, 1e-8)
    }

    /// For both Adagrads and Adam: the term that keeps the divisor above 0.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// For both Adagrads: step `t` uses the rate `lr / (1 + (t - 1) × lr_decay)`.
    pub fn lr_decay(self, lr_decay: f64) -> Self {
        Self { lr_decay, ..self }
    }

    /// For both Adagrads and FTRL: the first value of the sum of squares.
    pub fn initial_accumulator(self, initial_accumulator: f64) -> Self {
        Self { initial_accumulator, ..self }
    }

    /// For Adam: the decay rates of the two moments.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: (beta1, beta2), ..self }
    }

    /// For FTRL: the strength of L1 regularization, which sets weights to exactly 0.
    pub fn l1(self, l1: f64) -> Self {
        Self { l1, ..self }
    }

    /// For FTRL: the strength of L2 regularization.
    pub fn l2(self, l2: f64) -> Self {
        Self { l2, ..self }
    }

    /// For FTRL: what is added to the root of the sum of squares, to soften the first steps.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// The message that travels with each round.
    pub(crate) fn on_rows(&self) -> proto::Optimizer {
        let rule = match self.kind {
            Kind::Sgd => proto::Rule::Sgd,
            Kind::Adagrad => proto::Rule::Adagrad,
            Kind::RowwiseAdagrad => proto::Rule::RowwiseAdagrad,
            Kind::Adam => proto::Rule::SparseAdam,
            Kind::Ftrl => proto::Rule::Ftrl,
        };
        let Self { lr, eps, lr_decay, betas: (beta1, beta2), l1, l2, beta, .. } = *self;
        proto::Optimizer { rule: rule.into(), lr, eps, lr_decay, beta1, beta2, l1, l2, beta }
    }

    /// Refuses hyperparameters that make no sense for the variable `name`.
    pub fn check(&self, name: &str) -> Result<()> {
        let refuse = |why| Error::invalid(format!("the optimizer of {name:?}: {why}"));
        if !(0.0..=f32::MAX.into()).contains(&self.initial_accumulator) {
            let why = "the initial accumulator must be finite and not negative";
            return Err(refuse(why.to_owned()));
        }
        if let Some(stray) = self.stray_hyperparameter() {
            let kind = self.kind;
            return Err(refuse(format!("{kind:?} has no `{stray}`; drop it, or change the rule")));
        }
        check_optimizer(&self.on_rows()).map_err(refuse)
    }

    /// One that was set, and that the rule would ignore.
    fn stray_hyperparameter(&self) -> Option<&'static str> {
        use Kind::{Adagrad, Adam, Ftrl, RowwiseAdagrad};
        let accumulates = self.initial_accumulator != 0.0;
        let uses: [(_, _, &[Kind]); _] = [
            ("eps", self.eps != 0.0, &[Adagrad, RowwiseAdagrad, Adam]),
            ("lr_decay", self.lr_decay != 0.0, &[Adagrad, RowwiseAdagrad]),
            ("initial_accumulator", accumulates, &[Adagrad, RowwiseAdagrad, Ftrl]),
            ("betas", self.betas != BETAS, &[Adam]),
            ("l1", self.l1 != 0.0, &[Ftrl]),
            ("l2", self.l2 != 0.0, &[Ftrl]),
            ("beta", self.beta != 0.0, &[Ftrl]),
        ];
        let mut set = uses.into_iter().filter(|&(_, is_set, _)| is_set);
        set.find(|(_, _, rules)| !rules.contains(&self.kind)).map(|(name, ..)| name)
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
        let Self { kind, lr, eps, lr_decay, initial_accumulator, betas, l1, l2, beta } = self;
        write!(f, "{kind:?} lr {lr:?}")?;
        match kind {
            Kind::Sgd => Ok(()),
            Kind::Adam => write!(f, " eps {eps:?} betas {betas:?}"),
            Kind::Ftrl => {
                write!(f, " l1 {l1:?} l2 {l2:?} beta {beta:?} from {initial_accumulator:?}")
            }
            Kind::Adagrad | Kind::RowwiseAdagrad => {
                write!(f, " eps {eps:?} decay {lr_decay:?} from {initial_accumulator:?}")
            }
        }
    }
}
