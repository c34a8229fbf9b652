//! A step whose gradients are merged but not yet applied.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use super::dense::{Dense, Reduced};
use super::round::HeldRound;
use crate::job::Job;
use crate::{Error, Result};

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
    pub(super) job: &'a Job,
    pub(super) dense: Vec<(&'a mut Dense, Reduced)>,
    /// If the job has tables.
    pub(super) round: Option<HeldRound>,
}

impl HeldStep<'_> {
    /// The Euclidean norm of the merged gradient of all dense weights and rows. It has the same
    /// bits on every rank, and at any number of shards.
    pub fn norm(&self) -> f64 {
        let dense = self.dense.iter().flat_map(|(_, (gradient, _))| gradient.iter());
        let squares: f64 = dense.map(|&value| f64::from(value) * f64::from(value)).sum();
        (squares + self.round.as_ref().map_or(0.0, HeldRound::squared_norm)).sqrt()
    }

    /// Applies the gradient times `scale`.
    pub fn apply(self, scale: f32) -> Result<()> {
        if !scale.is_finite() {
            return Err(self.job.state.monitor().fail(Error::non_finite("the scale", scale)));
        }
        self.end(Some(scale))
    }

    /// Drops the gradient. Weights, optimizer state and step counts stay as they were.
    pub fn skip(self) -> Result<()> {
        self.end(None)
    }

    fn end(self, scale: Option<f32>) -> Result<()> {
        let Self { job, dense, round } = self;
        if let Some(round) = round {
            round.commit(scale)?;
        } else {
            // With no shard to compare the ranks' decisions, the name of a barrier does.
            job.named(&scale.map_or("skip".to_owned(), |scale| format!("apply × {scale}")))
                .barrier()?;
        }
        for (dense, reduced) in dense {
            dense.update(reduced, scale)?;
        }
        job.state.is_in_step.store(false, Relaxed);
        Ok(())
    }
}

impl fmt::Debug for HeldStep<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HeldStep(norm {})", self.norm())
    }
}
