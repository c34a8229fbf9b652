//! A step whose gradients are merged but not yet applied.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rowferry_pserver::Lookup;

use crate::dense::Reduced;
use crate::step::OPTIMIZER;
use crate::{Dense, Error, Job, Result};

/// The second half of a step, from [`Step::hold`](crate::Step::hold). Every rank must end it in
/// the same way, which it does if it goes by the [`norm`](Self::norm).
///
/// ```
/// # let job = rowferry::Job::init()?;
/// # let (step, loss) = (job.step(1.0)?, 0.0);
/// let held = step.hold(loss)?;
/// let scale = (5.0 / (held.norm() + 1e-6)).min(1.0); // clips the norm to 5
/// held.apply(scale as f32)?;
/// # job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[must_use = "a step changes nothing until it is applied"]
pub struct HeldStep<'a> {
    pub(crate) job: &'a Job,
    pub(crate) dense: Vec<(&'a mut Dense, Reduced)>,
    /// The sum of squares of the rows' gradient, if the job has tables.
    pub(crate) row_squares: Option<f64>,
    pub(crate) lookups: Vec<Lookup>,
    pub(crate) _is_open: Arc<()>,
}

impl HeldStep<'_> {
    /// The Euclidean norm of the merged gradient of all dense weights and rows. It has the same
    /// bits on every rank, and at any number of shards.
    pub fn norm(&self) -> f64 {
        let dense = self.dense.iter().flat_map(|(_, (gradient, _))| gradient.iter());
        let squares: f64 = dense.map(|&value| f64::from(value) * f64::from(value)).sum();
        (squares + self.row_squares.unwrap_or(0.0)).sqrt()
    }

    /// Applies the gradient times `scale`.
    pub fn apply(self, scale: f32) -> Result<()> {
        if !scale.is_finite() {
            return Err(self.job.core.fail(Error::non_finite("the scale", scale)));
        }
        self.end(Some(scale))
    }

    /// Drops the gradient. Weights, optimizer state and step counts stay as they were.
    pub fn skip(self) -> Result<()> {
        self.end(None)
    }

    fn end(self, scale: Option<f32>) -> Result<()> {
        let Self { job, dense, row_squares, lookups, .. } = self;
        if row_squares.is_some() {
            job.core.end_round(OPTIMIZER, |client| {
                client.commit(OPTIMIZER.to_owned(), scale, lookups)
            })?;
        } else {
            // With no shard to compare the ranks' decisions, the name of a barrier does.
            job.named(&scale.map_or("skip".to_owned(), |scale| format!("apply × {scale}")))
                .barrier()?;
        }
        dense.into_iter().for_each(|(dense, reduced)| dense.update(reduced, scale));
        job.core.is_in_step.store(false, Relaxed);
        Ok(())
    }
}

impl fmt::Debug for HeldStep<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HeldStep(norm {})", self.norm())
    }
}
