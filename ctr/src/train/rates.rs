//! The optimizers' settings at each step of a run.

use std::ops::Range;

use rowferry::Optimizer;

use crate::settings::Settings;

/// Adagrad's own.
const LEAST_EPS: f64 = 1e-10;

/// What the learning rates are multiplied by in a pass.
#[derive(Clone, Debug)]
pub(super) enum Rates {
    Search(f64),
    /// From a share down to nothing over these steps, which settles the weights.
    Cooling(f64, Range<u64>),
    /// For held-out rows, which have this `weight` beside the mean example of their batches. Dense
    /// weights stay, since the replay would teach them to trust rows that know its labels already.
    RowsAlone {
        share: f64,
        weight: f64,
    },
}

pub(super) struct Optimizers {
    pub rows: Optimizer,
    pub dense: Optimizer,
    /// What the rows' gradients are multiplied by.
    pub row_scale: f32,
}

impl Rates {
    /// For the step after `taken`.
    pub(super) fn at(&self, taken: u64, settings: &Settings) -> Optimizers {
        // Under Adagrad, a smaller gradient slows a row that has learnt before as a lower rate would,
        // and leaves a new one its full speed. So the last passes scale that, and not the rate.
        let (row_rate, row_scale, weight, dense_rate) = match *self {
            Rates::Search(share) => (share, 1.0, 1.0, share),
            Rates::Cooling(share, Range { start, end }) => {
                let share = share * (end - taken) as f64 / (end - start) as f64;
                (1.0, share, 1.0, share)
            }
            Rates::RowsAlone { share, weight } => (1.0, share, weight, 0.0),
        };
        let eps = (settings.row_damping / settings.batch as f64).max(LEAST_EPS);
        let rows = Optimizer::adagrad(row_rate * settings.row_lr);
        Optimizers {
            rows: rows.eps(weight * row_scale * eps).l2(weight * row_scale * settings.l2),
            dense: Optimizer::adam(dense_rate * settings.dense_lr),
            row_scale: row_scale as f32,
        }
    }
}
