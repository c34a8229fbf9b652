//! What one step does to a row that has no gradient.

use bytemuck::{Pod, Zeroable};
use rowferry_kernels::{Drift, RowRule};

/// First the drift. Then, with the new `m` and `v`, `w -= step_size * m / (sqrt(v) * correction + eps)`.
///
/// Row files hold these, so the order of the fields is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct IdleStep {
    drift: [f64; 5],
    pub step_size: f64,
    pub correction: f64,
    pub eps: f64,
}

impl IdleStep {
    /// `decay` times a weight is its gradient. The constants are the kernels' own, rounded to f32 as
    /// torch rounds them, since over a thousand steps that adds up.
    pub(crate) fn of(rule: RowRule, decay: f32) -> Self {
        let decay = f64::from(decay);
        match rule {
            RowRule::Sgd { lr } => Drift { ww: 1.0 - f64::from(lr) * decay, ..Drift::NONE }.into(),
            RowRule::Momentum(it) => {
                let [lr, keep, uptake, direct, carried] =
                    [it.lr, it.keep, it.uptake, it.direct, it.carried].map(f64::from);
                let ww = 1.0 - lr * decay * (direct + carried * uptake);
                Drift { ww, wm: -lr * carried * keep, mw: uptake * decay, mm: keep, vv: 1.0 }.into()
            }
            RowRule::Adam(it) => Self {
                drift: [it.shrink.into(), 0.0, 0.0, 1.0 - f64::from(it.uptake1), it.beta2.into()],
                step_size: it.step_size.into(),
                correction: it.correction.into(),
                eps: it.eps.into(),
            },
            _ => Drift::NONE.into(),
        }
    }

    pub(crate) fn drift(&self) -> Drift {
        let [ww, wm, mw, mm, vv] = self.drift;
        Drift { ww, wm, mw, mm, vv }
    }

    pub(crate) fn is_adam(&self) -> bool {
        self.eps > 0.0
    }
}

impl From<Drift> for IdleStep {
    fn from(Drift { ww, wm, mw, mm, vv }: Drift) -> Self {
        Self { drift: [ww, wm, mw, mm, vv], step_size: 0.0, correction: 0.0, eps: 0.0 }
    }
}
