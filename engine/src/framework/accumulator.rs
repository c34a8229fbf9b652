//! A table's gradient between a framework's backward passes and its optimizer's step.

use crate::Result;
use crate::rows::RowGradient;
use crate::step::Round;
use crate::table::Table;

/// The gradient from one look-up, times `factor`.
#[derive(Debug)]
struct Term {
    gradient: RowGradient,
    factor: f32,
    /// Whether this rank's share of the mean is not yet part of the factor.
    is_local: bool,
    is_finite: bool,
}

/// What a parameter's `grad` is in PyTorch: the sum of the gradients since it was last zeroed.
///
/// A gradient is *local* until [`share`](Self::share) makes it part of the mean over the ranks.
/// Scaling only changes factors, so it costs nothing. A factor of 0 removes the rows.
#[derive(Debug)]
pub struct GradientAccumulator {
    table: Table,
    terms: Vec<Term>,
}

impl GradientAccumulator {
    /// An empty one, for gradients of `table`.
    pub fn new(table: &Table) -> Self {
        Self { table: table.clone(), terms: Vec::new() }
    }

    /// Adds a local gradient, times `factor`.
    pub fn add(&mut self, gradient: RowGradient, factor: f32) {
        let is_finite = gradient.is_finite_times(factor);
        self.terms.push(Term { gradient, factor, is_local: true, is_finite });
    }

    /// Whether the local gradients have only finite values.
    pub fn local_is_finite(&self) -> bool {
        self.terms.iter().all(|term| !term.is_local || term.is_finite)
    }

    /// Scales the local gradients.
    pub fn scale_local(&mut self, factor: f32) {
        self.scale(1.0, factor);
    }

    /// Makes this rank's part of the mean `earlier` times what it was, plus `share` times the local
    /// gradients.
    pub fn share(&mut self, earlier: f32, share: f32) {
        self.scale(earlier, share);
        for term in &mut self.terms {
            term.is_local = false;
        }
    }

    fn scale(&mut self, shared: f32, local: f32) {
        self.terms.retain_mut(|term| {
            let factor = if term.is_local { local } else { shared };
            term.factor *= factor;
            factor != 0.0
        });
    }

    /// Adds this rank's part of the mean, times `factor`. It stays here, as `grad` does after a step.
    pub fn add_to(&self, round: &mut Round, factor: f32) -> Result<()> {
        // With no rows, the table's step count must still grow.
        if factor == 0.0 || self.terms.iter().all(|term| term.is_local) {
            return round.add(RowGradient::empty(&self.table)?);
        }
        for term in self.terms.iter().filter(|term| !term.is_local) {
            round.add(term.gradient.scaled(term.factor * factor))?;
        }
        Ok(())
    }
}
