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
    DecayingSgd,
    Momentum,
    DenseAdam,
    AdamW,
}

/// An update rule, with the formulas and defaults of `torch.optim` where it has the rule. In a
/// table, only the rows that have a gradient move, unless the rule says otherwise. A hyperparameter that the rule does not have is an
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
    weight_decay: f64,
    momentum: f64,
    dampening: f64,
    is_nesterov: bool,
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
            weight_decay: 0.0,
            momentum: 0.0,
            dampening: 0.0,
            is_nesterov: false,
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

    /// Like [`adam`](Self::adam), but torch's `Adam` on a table too: momentum goes on moving a row
    /// after its last gradient. A step still costs only the rows that it has.
    pub fn dense_adam(lr: f64) -> Self {
        Self::new(Kind::DenseAdam, lr, 1e-8)
    }

    /// Like [`dense_adam`](Self::dense_adam), with a decoupled weight decay of 0.01 on all rows.
    pub fn adamw(lr: f64) -> Self {
        Self::new(Kind::AdamW, lr, 1e-8).weight_decay(0.01)
    }

    /// For SGD. Even with 0, this makes it a rule of its own, which keeps a velocity for each weight
    /// and moves all rows.
    pub fn momentum(self, momentum: f64) -> Self {
        let is_sgd = matches!(self.kind, Kind::Sgd | Kind::DecayingSgd);
        Self { momentum, kind: if is_sgd { Kind::Momentum } else { self.kind }, ..self }
    }

    /// For momentum: the share of a gradient that the velocity leaves out.
    pub fn dampening(self, dampening: f64) -> Self {
        Self { dampening, ..self }
    }

    /// For momentum: whether it is Nesterov's.
    pub fn nesterov(self, is_nesterov: bool) -> Self {
        Self { is_nesterov, ..self }
    }

    /// For SGD, Adagrad, dense Adam and AdamW: shrinks all rows. Even with 0, it makes plain SGD a rule
    /// of its own. Under Adagrad and dense Adam, each step then takes a pass over the table.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        let kind = if self.kind == Kind::Sgd { Kind::DecayingSgd } else { self.kind };
        Self { weight_decay, kind, ..self }
    }

    /// For both Adagrads and all Adams: the term that keeps the divisor above 0.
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

    /// For all Adams: the decay rates of the two moments.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: (beta1, beta2), ..self }
    }

    /// For FTRL: the strength of L1 regularization, which sets weights to exactly 0.
    pub fn l1(self, l1: f64) -> Self {
        Self { l1, ..self }
    }

    /// For plain SGD, both Adagrads and [`adam`](Self::adam), on a table: adds `l2` times a row to
    /// its gradient, once in each step that has one. For FTRL: the strength of its L2 regularization.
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
            Kind::DecayingSgd => proto::Rule::DecayingSgd,
            Kind::Momentum => proto::Rule::Momentum,
            Kind::DenseAdam | Kind::AdamW => proto::Rule::Adam,
        };
        let Self { lr, eps, lr_decay, betas: (beta1, beta2), l1, l2, beta, .. } = *self;
        let Self { weight_decay, momentum, dampening, is_nesterov, .. } = *self;
        let is_decoupled = self.kind == Kind::AdamW;
        proto::Optimizer {
            rule: rule.into(),
            lr,
            eps,
            lr_decay,
            beta1,
            beta2,
            l1,
            l2,
            beta,
            weight_decay,
            is_decoupled,
            momentum,
            dampening,
            is_nesterov,
        }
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

    /// Refuses what only rows have, for the dense variable `name`.
    pub(crate) fn check_suits_dense(&self, name: &str) -> Result<()> {
        let why = match self.kind {
            Kind::RowwiseAdagrad | Kind::Ftrl => {
                format!("{:?} is for rows; use SGD, Adagrad or Adam", self.kind)
            }
            _ if self.l2 != 0.0 => "`l2` is for rows; use `weight_decay`".to_owned(),
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("{name:?} is dense, and {why}")))
    }

    /// One that was set, and that the rule would ignore.
    fn stray_hyperparameter(&self) -> Option<&'static str> {
        use Kind::{Adagrad, Adam, AdamW, DecayingSgd, DenseAdam, Ftrl, Momentum, RowwiseAdagrad};
        let accumulates = self.initial_accumulator != 0.0;
        let uses: [(_, _, &[Kind]); _] = [
            ("eps", self.eps != 0.0, &[Adagrad, RowwiseAdagrad, Adam, DenseAdam, AdamW]),
            ("lr_decay", self.lr_decay != 0.0, &[Adagrad, RowwiseAdagrad]),
            ("initial_accumulator", accumulates, &[Adagrad, RowwiseAdagrad, Ftrl]),
            ("betas", self.betas != BETAS, &[Adam, DenseAdam, AdamW]),
            ("l1", self.l1 != 0.0, &[Ftrl]),
            ("l2", self.l2 != 0.0, &[Kind::Sgd, Adagrad, RowwiseAdagrad, Adam, Ftrl]),
            ("beta", self.beta != 0.0, &[Ftrl]),
            (
                "weight_decay",
                self.weight_decay != 0.0,
                &[DecayingSgd, Momentum, Adagrad, DenseAdam, AdamW],
            ),
            ("momentum", self.momentum != 0.0, &[Momentum]),
            ("dampening", self.dampening != 0.0, &[Momentum]),
            ("nesterov", self.is_nesterov, &[Momentum]),
        ];
        let mut set = uses.into_iter().filter(|&(_, is_set, _)| is_set);
        set.find(|(_, _, rules)| !rules.contains(&self.kind)).map(|(name, ..)| name)
    }

    /// Checks that `self` can take over the state of `current`.
    pub(crate) fn check_successor(&self, current: Option<&Self>, name: &str) -> Result<()> {
        if current.is_none_or(|current| current.on_rows().rule != self.on_rows().rule) {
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
        let Self { kind, lr, eps, lr_decay, initial_accumulator, betas, l1, l2, beta, .. } = self;
        write!(f, "{kind:?} lr {lr:?}")?;
        if self.weight_decay != 0.0 {
            write!(f, " weight decay {:?}", self.weight_decay)?;
        }
        if *l2 != 0.0 && *kind != Kind::Ftrl {
            write!(f, " l2 {l2:?}")?;
        }
        match kind {
            Kind::Sgd | Kind::DecayingSgd => Ok(()),
            Kind::Momentum => {
                let Self { momentum, dampening, is_nesterov, .. } = self;
                write!(f, " momentum {momentum:?} dampening {dampening:?} nesterov {is_nesterov}")
            }
            Kind::Adam | Kind::DenseAdam | Kind::AdamW => write!(f, " eps {eps:?} betas {betas:?}"),
            Kind::Ftrl => {
                write!(f, " l1 {l1:?} l2 {l2:?} beta {beta:?} from {initial_accumulator:?}")
            }
            Kind::Adagrad | Kind::RowwiseAdagrad => {
                write!(f, " eps {eps:?} decay {lr_decay:?} from {initial_accumulator:?}")
            }
        }
    }
}
