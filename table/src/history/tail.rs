//! How far Adam's momentum carries a row after its last gradient.
//!
//! With the `m` and `v` of that moment, each idle step takes `weight * m / (sqrt(v) + eps)` from a
//! weight, for two numbers that are the same for all rows of one stamp. Their `eps` differ, so the
//! terms have no common closed form. But where they lie within a tenth of each other, the two nodes
//! of a Gaussian quadrature stand for any number of terms, to within a millionth of their sum.

use rowferry_kernels::Pair;

use super::idle_step::IdleStep;

/// A tail ends once `m / sqrt(v)` has fallen to this share, or `m` to the next.
const LEAST_MOVEMENT: f64 = 1e-9;
const LEAST_MOMENTUM: f64 = 1e-30;
/// How far a term's `eps` may be from the first of its pair.
const SPREAD: f64 = 0.1;
/// Leaves nothing of a term, and still fits into an f32.
const MOST: f64 = 1e37;
/// Stands in for a `v` of zero, as under a `beta2` of 0.
const LEAST_ROOT: f64 = 1e-30;

pub(super) struct Tail {
    /// The last stands for `run`.
    pub pairs: Vec<Pair>,
    /// The steps in it, after which `pairs` have had their decay.
    pub steps: usize,
    pub has_ended: bool,
    /// What is left of `m`, and of the root of `v`.
    first: f64,
    root: f64,
    run: Run,
}

/// Terms whose `eps` lie close together: the weighted sums of the powers 0 to 3 of `eps / base - 1`.
#[derive(Default)]
struct Run {
    base: f64,
    moments: [f64; 4],
}

impl Tail {
    pub(super) fn new() -> Self {
        let run = Run::default();
        Self { pairs: Vec::new(), steps: 0, has_ended: false, first: 1.0, root: 1.0, run }
    }

    pub(super) fn push(&mut self, step: &IdleStep) {
        let drift = step.drift();
        self.steps += 1;
        self.first *= drift.mm;
        self.root = (self.root * drift.vv.sqrt()).max(LEAST_ROOT);
        self.run.moments = self.run.moments.map(|moment| moment * drift.ww);
        for pair in &mut self.pairs {
            pair.weights = pair.weights.map(|weight| weight * drift.ww as f32);
        }
        let divisor = self.root * step.correction;
        let eps = step.eps / divisor;
        if self.pairs.is_empty() || (eps - self.run.base).abs() > SPREAD * self.run.base {
            self.run = Run { base: eps, moments: [0.0; 4] };
            self.pairs.push(Pair::default());
        }
        let offset = eps / self.run.base - 1.0;
        let mut term = step.step_size * self.first / divisor;
        for moment in &mut self.run.moments {
            *moment += term;
            term *= offset;
        }
        let last = self.pairs.len() - 1;
        self.pairs[last] = self.run.quadrature();
        self.has_ended = self.first < (LEAST_MOVEMENT * self.root).max(LEAST_MOMENTUM);
    }
}

impl Run {
    /// The two terms that have the same four moments.
    fn quadrature(&self) -> Pair {
        let [total, first, second, third] = self.moments;
        let pair = |shares: [f64; 2], offsets: [f64; 2]| Pair {
            weights: shares.map(|share| (total * share).min(MOST) as f32),
            eps: offsets.map(|offset| (self.base * (1.0 + offset)).min(MOST) as f32),
        };
        if total <= 0.0 {
            return pair([0.0; 2], [0.0; 2]);
        }
        let mean = first / total;
        let variance = second / total - mean * mean;
        // One node is then as good, and the skew would be all rounding.
        if variance < 1e-12 {
            return pair([1.0, 0.0], [mean; 2]);
        }
        let skew = (third / total - 3.0 * mean * variance - mean * mean * mean) / (2.0 * variance);
        let reach = (skew * skew + variance).sqrt();
        let (low, high) = (skew - reach, skew + reach);
        pair([high / (2.0 * reach), -low / (2.0 * reach)], [mean + low, mean + high])
    }
}
